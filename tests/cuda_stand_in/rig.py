"""A cluster whose sidecars and ranks use the stand-in."""

import contextlib
import itertools
import os
from pathlib import Path

import kvferry
import kvferry.cuda
from cuda_stand_in import tensor
from cuda_stand_in.library import Control
from gpu.exact import SHORT
from harness import Cluster, wait_for
from harness.operate import showing_gpus

HOST = None
#: A GPU of an NVL72 rack, whose sidecar has an IMEX channel.
RACK = {"STAND_IN_CLIQUE": "7", "STAND_IN_IMEX": "1"}
#: Its GPUs are in sysfs too. Any user but root would need a user namespace for that, which the
#: stand-in's IPC cannot leave.
MACHINE = [] if os.geteuid() else showing_gpus()

_ids = itertools.count(1)


class Rig(Cluster):
    """``memory`` is what GPU pools are made of: "malloc", or VMM with that kind of handle."""

    def __init__(self, memory="malloc"):
        super().__init__()
        self.memory, self.chunked = memory, set()

    def sidecar(self, env=None, prefix=(), **options):
        """The sidecar also gets the attribute ``driver``. Its GPUs' ordinals are not the ranks'."""
        options["prefix"] = [*MACHINE, *prefix]
        control = Control(self.folder)
        env = control.env | {"CUDA_VISIBLE_DEVICES": "1,0"} | (env or {})
        sidecar = super().sidecar(env=env, **{"staging_size": "8MiB", "transport": "tcp"} | options)
        sidecar.driver = control
        return sidecar

    def rank(self, sidecar, role, gpu, layout=SHORT, num_blocks=64, misalign=0, **options):
        options = {"engine_id": f"gpu-{next(_ids)}", "model": "test-model", **options}
        if gpu is HOST:
            return self.attach(sidecar, role, layout, num_blocks, **options)
        tensors = tensor.layers(gpu, layout, num_blocks, misalign, self.memory)
        chunked = {one.storage.chunked for one in tensors} - {None}
        self.chunked |= chunked
        rank = kvferry.cuda.attach(sidecar.socket, tensors, role=role, layout=layout, **options)
        rank.engine_id, rank.layout, rank.num_blocks = options["engine_id"], layout, num_blocks
        rank.sidecar, rank.layer, rank.chunked = sidecar, tensors.__getitem__, chunked
        self.ranks.append(rank)
        return rank

    def ends(self, transport, **options):
        """The producer's sidecar and the consumer's."""
        if transport == "local":
            return (self.sidecar(**options),) * 2
        return tuple(self.sidecar(transport=transport, **options) for _ in range(2))

    def ranks_on(self, ends, gpus=(0, 0), layout=SHORT, **options):
        roles = ("kv_producer", "kv_consumer")
        places = zip(ends, roles, gpus, strict=True)
        return [self.rank(*place, layout, **options) for place in places]

    def close(self):
        violations = [path.read_text() for path in Path(self.folder).glob("*/violations")]
        super().close()
        for memory in self.chunked:
            memory.free()
        assert not violations, violations


def mapped(sidecar):
    """How many allocations and chunks the sidecar has mapped, its own included."""
    return Path(f"/proc/{sidecar.pid}/maps").read_text().count("memfd:stand-in-")


def chunks_held(pid):
    """The descriptors and mappings by which a process keeps VMM chunks allocated."""
    links = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(str(path.readlink()))
    return (" ".join(links) + Path(f"/proc/{pid}/maps").read_text()).count("memfd:stand-in-chunk")


def wait_released(sidecar):
    """Waits until the sidecar holds nothing of any VMM pool."""
    wait_for(lambda: not sidecar.driver.vmm_in_use(), "every handle to be released", timeout=10)
    wait_for(lambda: not chunks_held(sidecar.pid), "every descriptor to be closed", timeout=10)
