"""Sidecars that have caches, and that name each other in --reuse-from."""

from harness.reuse import PATIENT
from harness.sidecar import free_port, wait_for

#: A block of `harness.pages.SMALL`, and what the cache is charged for it.
BLOCK_BYTES = 3 * 2 * 16 * 128
CHARGED = BLOCK_BYTES + BLOCK_BYTES // 512 + 128


def room_for(blocks):
    return blocks * CHARGED


def keeping(cluster, **flags):
    """One sidecar, which knows of no other."""
    return cluster.sidecar(**PATIENT | {"transport": "tcp", "cache_size": "16MiB"} | flags)


def fleet(cluster, each, **flags):
    """``each`` is the number of sidecars, or a list with each one's own flags."""
    each = [{}] * each if isinstance(each, int) else each
    addresses = [f"127.0.0.1:{free_port()}" for _ in each]
    sidecars = [
        keeping(cluster, listen=address, reuse_from=addresses, **flags | own)
        for address, own in zip(addresses, each, strict=True)
    ]
    wait_met(sidecars)
    return sidecars


def answering(sidecar):
    return {one["address"] for one in sidecar.status()["reuse_from"] if one["answers"]}


def wait_met(sidecars):
    for sidecar in sidecars:
        others = {one.address for one in sidecars if one is not sidecar}
        wait_for(lambda s=sidecar, o=others: answering(s) >= o, "the sidecars to meet")
