"""The ``events`` setting and bypassed requests, with no engine."""

import logging
from types import SimpleNamespace

import pytest
from vllm.config.kv_events import KVEventsConfig
from vllm.v1.request import Request

import kvferry
from kvferry import params
from kvferry.vllm.commands import Bypass
from kvferry.vllm.groups import CacheGroup, Caches
from kvferry.vllm.patches import Watch
from kvferry.vllm.scheduler.consumer import Consumer
from kvferry.vllm.scheduler.events import Tap
from kvferry.vllm.settings import logger, read_events
from vllm import SamplingParams

PUBLISH = "tcp://127.0.0.1:5557"


def read(setting=PUBLISH, own=None, caching=True, dp_rank=0, socket="/run/kvferry.sock"):
    config = SimpleNamespace(
        kv_events_config=own,
        cache_config=SimpleNamespace(enable_prefix_caching=caching),
        parallel_config=SimpleNamespace(data_parallel_index=dp_rank),
    )
    return read_events(config, setting, socket)


def test_each_data_parallel_rank_has_its_own_endpoints():
    setting = {"publish": PUBLISH, "replay": "ipc:///run/replay"}
    first, third = read(setting), read(setting, dp_rank=2)
    assert (first.publish, first.replay) == (PUBLISH, "ipc:///run/replay")
    assert (third.publish, third.replay) == ("tcp://127.0.0.1:5559", "ipc:///run/replay_dp2")
    assert first.source != third.source and first.source.startswith("ipc:///run/")


def test_a_users_own_config_lends_its_topic():
    assert read(own=KVEventsConfig(True, topic="kv@pod")).topic == "kv@pod"


@pytest.mark.parametrize(
    ("changes", "named"),
    [({"caching": False}, "prefix caching"), ({"own": KVEventsConfig()}, "enable_kv_cache_events")],
)
def test_start_up_says_why_no_events_will_flow(changes, named, caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    with caplog.at_level(logging.WARNING):
        assert read(**changes) is None
    assert "no KV events will flow" in caplog.text and named in caplog.text


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"setting": True}, "must be a ZMQ endpoint"),
        ({"setting": {"replay": PUBLISH}}, "must be a ZMQ endpoint"),
        ({"own": KVEventsConfig(True, endpoint=PUBLISH)}, "both name"),
        ({"socket": "/" + "x" * 99 + "/s"}, "shorter folder"),
    ],
)
def test_a_setting_that_cannot_work_is_named(changes, named):
    with pytest.raises(kvferry.Error, match=named):
        read(**changes)


def test_a_missing_internal_is_named():
    manager = SimpleNamespace(take_events=list, enable_kv_cache_events=False)
    with pytest.raises(kvferry.Error, match=r"needs BlockPool\.enable_kv_cache_events"):
        Tap(manager, read(), 0, Watch())


def test_the_helpers_take_vllms_sampling_parameters_and_a_bypass_loads_nothing():
    sampling = SamplingParams(max_tokens=8, min_tokens=2, extra_args={"mine": 1})
    prefill = Request("p", list(range(40)), params.for_prefill(sampling), None)
    assert (prefill.max_tokens, prefill.kv_transfer_params["do_remote_decode"]) == (1, True)
    assert (sampling.max_tokens, sampling.extra_args) == (8, {"mine": 1})

    ticket = kvferry.new_ticket("prefill", ["127.0.0.1:1"], 40)
    decode = Request("d", list(range(40)), params.bypass(params.for_decode(sampling, ticket)), None)
    consumer = Consumer(Caches([CacheGroup(0, "full", 16, 1, {})], 1))
    consumer.arrive(decode)
    assert consumer.tokens_to_load(decode, 0) == 0
    (command,) = consumer.take_commands()
    assert isinstance(command, Bypass) and command.ticket["kvferry"] == ticket["kvferry"]
