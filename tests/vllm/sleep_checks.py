"""vLLM's own GPU worker sleeps and wakes a rank of a real sidecar. test_schedulers.py runs these.

There is no GPU, so the worker's allocator is a recorder of whether the sidecar has the pool.
"""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from vllm.config import KVTransferConfig
from vllm.v1.worker import gpu_worker

from harness import Handoff
from kvferry.vllm import KvFerryConnector
from kvferry.vllm.patches import Watch
from kvferry.vllm.worker.sleep import Sleeper


@pytest.fixture
def engine(cluster, monkeypatch):
    producer, consumer = cluster.pair("tcp")
    connector, watch = object.__new__(KvFerryConnector), Watch()
    connector._worker = SimpleNamespace(sleeper=Sleeper(producer, 30, MagicMock(), None))
    monkeypatch.setattr(gpu_worker, "has_kv_transfer_group", lambda: True)
    monkeypatch.setattr(gpu_worker, "get_kv_transfer_group", lambda: connector)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda *_: None)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda: (0, 0))
    connector._worker.sleeper.follow(watch, pages_go=True)

    def is_mapped():
        return bool(producer.sidecar.status()["ranks"])

    worker, seen = MagicMock(), []
    worker.vllm_config.model_config.enable_nccl_comm_suspend = False
    for name in ("suspend", "discard", "resume"):
        getattr(worker.sleep_mode_backend, name).side_effect = lambda *_: seen.append(is_mapped())
    yield SimpleNamespace(
        do=lambda method, *given: getattr(gpu_worker.Worker, method)(worker, *given),
        is_mapped=is_mapped,
        mapped_at_remaps=seen,
        handoff=lambda: Handoff(producer, consumer, 100).offered(),
    )
    watch.close()


@pytest.mark.parametrize(("method", "argument"), [("sleep", 1), ("discard", ("kv_cache",))])
def test_the_rank_is_detached_before_its_pages_go_and_until_they_are_back(engine, method, argument):
    unloaded = engine.handoff()
    engine.do(method, argument)
    assert unloaded.released() == "released"
    engine.do("wake_up", ["weights"])
    assert not engine.is_mapped()
    engine.do("wake_up", ["kv_cache"])
    assert engine.mapped_at_remaps == [False] * 3
    handoff = engine.handoff()
    handoff.check_loaded(handoff.load())


def test_discarding_or_waking_other_memory_leaves_a_lease_alone(engine):
    handoff = engine.handoff()
    engine.do("discard", ("weights",))
    engine.do("wake_up")
    handoff.check_loaded(handoff.load())


if hasattr(KVTransferConfig, "kv_cache_access"):

    @pytest.mark.parametrize(
        ("extensible", "access"), [(False, "LEGACY_IPC"), (True, "EXPORTS_FD")]
    )
    def test_vllm_is_told_how_to_allocate_and_that_it_may_sleep(extensible, access):
        config = KVTransferConfig(
            kv_connector="KvFerryConnector",
            kv_connector_module_path="kvferry.vllm",
            kv_role="kv_producer",
            kv_connector_extra_config={"extensible_cache": extensible},
        )
        assert config.kv_cache_access().name == access
        assert KvFerryConnector.supports_sleep_mode(config)
