"""vLLM's own GPU worker sizes its extensible cache beside a real sidecar. test_room.py runs these.

The sidecar and the connector use the stand-in for the CUDA driver. The worker has no model, its
cache only counts bytes, and the GPU's free memory is what that and the sidecar have not taken.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from vllm.config import CacheConfig, KVTransferConfig
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheTensor
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker import extensible_kv_cache, gpu_worker, worker_base

import kvferry
import kvferry.vllm
from cuda_stand_in import library, tensor
from cuda_stand_in.rig import Rig, chunks_held
from gpu.vmm import on
from harness import wait_for
from kvferry.client import link

MIB = 1 << 20
TOTAL, WEIGHTS, BLOCK = 16384 * MIB, 4096 * MIB, 2 * MIB
#: What vLLM keeps free for itself.
MARGIN = extensible_kv_cache.KV_CACHE_MARGIN_FLOOR_BYTES
#: The rank that holds the room has one chunk, and the cache is made of whole blocks.
ROUNDING = 8 * MIB
#: What the worker calls that needs a model, a GPU or other workers.
LEFT_OUT = (
    "ensure_kv_transfer_initialized",
    "get_pp_group",
    "kernel_warmup",
    "preserve_serving_state",
    "run_kv_cache_sizing_warmup",
    "set_random_seed",
    "warmup_kernels",
    "freeze_gc_heap",
)


class CountedBytes:
    """Stands in for vLLM's ExtensibleTensor."""

    granularity, physical_bytes = BLOCK, 0

    def __init__(self, _size, device, **_):
        self.device = device

    def resize_segments_(self, sizes, zero_new):
        self.physical_bytes = sum(sizes)

    def release_physical(self):
        self.physical_bytes = 0


def share(sidecar):
    """All that the sidecar has from the driver. The stand-in's pinned memory counts too."""
    if sidecar.process is None or sidecar.process.poll() is not None:
        return 0
    maps = Path(f"/proc/{sidecar.pid}/maps").read_text()
    ranges = re.findall(r"^(\w+)-(\w+) .*memfd:stand-in-", maps, re.M)
    return sum(int(end, 16) - int(start, 16) for start, end in ranges)


class Engine:
    def __init__(self, patch, sidecar, utilization=None, multi=False, extensible=True, timeout=30):
        self.sidecar = sidecar
        extra = {
            "socket": sidecar.socket,
            "extensible_cache": extensible,
            "attach_timeout": timeout,
        }
        entry = {"kv_connector": "KvFerryConnector", "kv_connector_extra_config": extra}
        if multi:
            children = {"connectors": [entry | {"kv_role": "kv_both"}]}
            entry = {"kv_connector": "MultiConnector", "kv_connector_extra_config": children}
        config = MagicMock(kv_transfer_config=KVTransferConfig(kv_role="kv_both", **entry))
        config.model_config.multimodal_config, config.model_config.enforce_eager = None, False
        config.compilation_config.mode = gpu_worker.CompilationMode.NONE
        config.cache_config = CacheConfig(
            enable_extensible_kv_cache=extensible, gpu_memory_utilization=utilization
        )
        patch.setattr(CacheConfig, "get_resolved_kv_cache_layout", lambda _: KVCacheLayout.BLHNC)
        layer = KVCacheTensor(size=TOTAL, layers=["0"], layer_stride=BLOCK, block_stride=BLOCK)
        self.plan = KVCacheConfig(TOTAL // BLOCK, [layer], [])
        device = torch.device("cuda", 1)
        self.cache = extensible_kv_cache.ExtensibleKVCache(self.plan, device, KVCacheLayout.BLHNC)
        patch.setattr(torch.accelerator, "get_memory_info", lambda *_: (self.free(), TOTAL))

        self.worker = worker = object.__new__(gpu_worker.Worker)
        for name in ("cache", "compilation", "model", "parallel", "scheduler"):
            setattr(worker, f"{name}_config", getattr(config, f"{name}_config"))
        worker.vllm_config, worker.device = config, device
        worker.model_runner = MagicMock(extensible_kv_cache=self.cache)
        for name in ("_get_cudagraph_capture_context", "_maybe_get_memory_pool_context"):
            setattr(worker, name, MagicMock())
        worker._maybe_activate_jit_monitor = MagicMock()
        worker.init_free_memory = self.free() + WEIGHTS
        worker.requested_memory = TOTAL * config.cache_config.resolved_gpu_memory_utilization
        self.wrapper = worker_base.WorkerWrapperBase()
        self.wrapper.worker, self.wrapper.vllm_config = worker, config

    def free(self):
        return TOTAL - WEIGHTS - self.cache.physical_bytes - share(self.sidecar)

    def start(self, while_capturing=None):
        """Makes the engine core's calls, and returns the cache's size."""
        self.worker.model_runner.capture_model.side_effect = while_capturing
        with on(self.worker.device.index):
            self.wrapper.initialize_from_config([self.plan])
            self.cache.commit(self.wrapper.compile_or_warm_up_model().num_kv_blocks, shrink=True)
        self.worker.model_runner.capture_model.assert_called_once()
        return self.cache.physical_bytes

    def check_room(self, rig):
        """Once the real pool is attached, vLLM has its margin, and no more lies idle."""
        assert self.sidecar.status()["ranks"] == []
        assert not chunks_held(self.sidecar.pid) and not chunks_held(os.getpid())
        rig.rank(self.sidecar, "kv_both", self.worker.device.index).close()
        assert MARGIN <= self.free() < MARGIN + ROUNDING


@pytest.fixture
def rig(monkeypatch):
    folder = Path(os.environ["TEST_STAND_IN"])
    for module in (library, tensor):
        monkeypatch.setattr(module, "build", lambda: folder)
    with Rig() as rig:
        for name, value in library.Control(rig.folder).env.items():
            monkeypatch.setenv(name, value)
        tensor.driver()
        yield rig


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    kvferry.vllm.register()
    for name in LEFT_OUT:
        monkeypatch.setattr(gpu_worker, name, MagicMock())
    monkeypatch.setattr(gpu_worker, "_min_across_ranks", lambda blocks: blocks)
    monkeypatch.setattr(gpu_worker, "granule_size", lambda _: BLOCK)
    monkeypatch.setattr(gpu_worker, "PeakTracker", lambda _: None)
    monkeypatch.setattr(worker_base, "set_current_vllm_config", MagicMock())
    monkeypatch.setattr(extensible_kv_cache, "ExtensibleTensor", CountedBytes)
    for name in ("current_device_index", "empty_cache", "memory_reserved", "synchronize"):
        monkeypatch.setattr(torch.accelerator, name, lambda *_: 0)
    monkeypatch.setattr(torch.accelerator, "memory_stats", lambda *_: {})
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", MagicMock())


@pytest.mark.parametrize(("staging", "multi"), [(8, False), (384, True), (2048, False)])
def test_the_cache_leaves_what_the_sidecar_takes(rig, monkeypatch, staging, multi):
    engine = Engine(monkeypatch, rig.sidecar(staging_size=f"{staging}MiB"), multi=multi)
    assert share(engine.sidecar) == 0
    engine.start()
    assert share(engine.sidecar) >= staging * MIB
    engine.check_room(rig)
    # The blocks that warm-up may commit were counted with the share taken, too.
    assert engine.cache.warmup_committable_blocks <= engine.cache.num_committed_blocks


@pytest.mark.parametrize("utilization", [None, 0.5])
def test_a_sidecars_first_engine_and_its_next_get_the_same_cache(rig, monkeypatch, utilization):
    sidecar = rig.sidecar(staging_size="64MiB")
    first, second = (Engine(monkeypatch, sidecar, utilization).start() for _ in range(2))
    budget = TOTAL * utilization if utilization else TOTAL - MARGIN - share(sidecar)
    assert first == second == pytest.approx(budget - WEIGHTS, abs=ROUNDING)


def test_a_sidecar_that_is_not_up_yet_is_waited_for(rig, monkeypatch):
    engine, tries = Engine(monkeypatch, rig.sidecar(start=False)), []
    close = link.Link.close
    monkeypatch.setattr(link.Link, "close", lambda self: tries.append(close(self)))
    with ThreadPoolExecutor(1) as pool:
        started = pool.submit(engine.start)
        wait_for(lambda: tries, "the worker to find no sidecar")
        engine.sidecar.start()
        started.result()
    engine.check_room(rig)


def test_a_sidecar_that_never_comes_is_named(rig, monkeypatch):
    engine = Engine(monkeypatch, rig.sidecar(start=False), timeout=0)
    with pytest.raises(kvferry.Error, match="no sidecar answered"):
        engine.start()
    assert not chunks_held(os.getpid())


def test_a_sidecar_that_restarts_during_warm_up_has_its_room(rig, monkeypatch, caplog):
    engine = Engine(monkeypatch, rig.sidecar())
    caplog.set_level("INFO", "kvferry")

    def restart():
        engine.sidecar.restart()
        wait_for(lambda: "attached again" in caplog.text, "the rank to attach again")

    engine.start(while_capturing=restart)
    engine.check_room(rig)


def test_a_measurement_without_the_sidecar_is_refused(rig, monkeypatch, caplog):
    engine = Engine(monkeypatch, rig.sidecar())

    def kill():
        engine.sidecar.kill()
        wait_for(lambda: "lost the sidecar" in caplog.text, "the rank to notice")

    with pytest.raises(kvferry.Error, match="was down when vLLM measured"):
        engine.start(while_capturing=kill)


def test_the_room_outlasts_sleep_and_a_restart_of_the_sidecar(rig, monkeypatch):
    engine = Engine(monkeypatch, rig.sidecar(staging_size="64MiB"))
    size, cap = engine.start(), engine.cache.torch_memory_limit
    taken = share(engine.sidecar)
    engine.cache.release_physical()
    engine.sidecar.restart()
    engine.cache.recommit()
    assert (engine.cache.physical_bytes, engine.cache.torch_memory_limit) == (size, cap)
    assert engine.free() - cap >= taken + extensible_kv_cache.KV_CACHE_NON_TORCH_RESERVE_BYTES
    engine.check_room(rig)


def test_no_other_cache_and_no_other_connector_needs_a_sidecar_yet(rig, monkeypatch):
    absent = rig.sidecar(start=False)
    plain = Engine(monkeypatch, absent, extensible=False, timeout=0)
    plain.wrapper.initialize_from_config([plain.plan])
    plain.worker.model_runner.initialize_kv_cache.assert_called_once()
    other = Engine(monkeypatch, absent, timeout=0)
    other.worker.vllm_config.kv_transfer_config = None
    assert other.start() == TOTAL - WEIGHTS - MARGIN
