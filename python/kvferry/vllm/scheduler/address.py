"""Whether the address at which vllm-router reaches this engine leads to no other.

The router takes whoever last answered at an address for the engine that will answer next. That is
wrong behind a Kubernetes Service or any other balancer, so there it is not told who answered.
"""

from __future__ import annotations

import functools
import ipaddress
import logging
import re
import socket

logger = logging.getLogger("vllm.kvferry")

_PREFILL = re.compile(r"___prefill_addr_\[?(.+?)\]?:([0-9]{1,5})/?(?:@[0-9]+)?___decode_addr_")


def leads_only_here(routers_id: str) -> bool:
    found = _PREFILL.match(routers_id)
    return found is not None and _is_own(found[1], int(found[2]))


@functools.lru_cache(maxsize=256)
def _is_own(host: str, port: int) -> bool:
    own = _is_this_machine(host) and port in _served_ports()
    if not own:
        logger.info(
            "kvferry: the router reaches this engine at %r, which may stand for others too, so "
            'handoffs follow prefill. If it is this engine\'s alone, set "overlap": true',
            f"{host}:{port}",
        )
    return own


def _is_this_machine(host: str) -> bool:
    import psutil

    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        # A lookup would block the scheduler, on a name that any client can choose.
        return host.partition(".")[0] in ("localhost", socket.gethostname().partition(".")[0])
    own = {one.address.partition("%")[0] for card in psutil.net_if_addrs().values() for one in card}
    return address.is_loopback or str(address) in own


@functools.cache
def _served_ports() -> frozenset[int]:
    """No setting tells the scheduler the API's port, but the process that started it listens."""
    import psutil

    try:
        parent = psutil.Process().parent()
        sockets = parent.net_connections("tcp") if parent else []
    except psutil.Error:
        return frozenset()
    return frozenset(one.laddr.port for one in sockets if one.status == psutil.CONN_LISTEN)
