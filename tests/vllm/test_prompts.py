"""A prompt is read and hashed once, on vLLM's input thread, and workers get only its digest."""

import pickle
from types import SimpleNamespace

import pytest
from rig.engine import TO_PREFILL
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore

import kvferry
from kvferry.vllm.groups import CacheGroup, Caches
from kvferry.vllm.patches import Watch
from kvferry.vllm.scheduler.consumer import Consumer
from kvferry.vllm.scheduler.producer import Producer
from kvferry.vllm.scheduler.prompts import name_of, read_on_arrival
from kvferry.vllm.scheduler.requests import stop_after
from vllm import SamplingParams

CACHES = Caches([CacheGroup(0, "full", 16, 1, {})], 1)
IDS = list(range(20_000))


@pytest.fixture
def arrive():
    """Makes a request as vLLM's input thread does."""
    watch, manager = Watch(), object()
    scheduler = SimpleNamespace(kv_cache_manager=manager)
    core = SimpleNamespace(scheduler=scheduler, mm_receiver_cache=None, request_block_hasher=None)
    read_on_arrival(watch, manager, CACHES, media_from_ticket=False)

    def arrive(params):
        sampling = SamplingParams(max_tokens=8, extra_args={"kv_transfer_params": params})
        sent = EngineCoreRequest("r", list(IDS), None, sampling, None, 0.0, None, None, None)
        return EngineCore.preprocess_add_request(core, sent)[0]

    yield arrive
    watch.close()


def test_the_step_neither_reads_nor_hashes_a_prompt_and_sends_no_tokens(arrive):
    producer, consumer = Producer(CACHES, "prefill", ["127.0.0.1:1"], None), Consumer(CACHES)
    prefill = arrive(TO_PREFILL)
    prefill._all_token_ids[:] = [None] * len(IDS)
    producer.arrive(prefill)
    prefill.num_computed_tokens = len(IDS)
    _, ticket = producer.finish(prefill, [[1]], completed=True)
    decode = arrive(ticket)
    decode._all_token_ids[:] = [None] * len(IDS)
    consumer.arrive(decode)
    commands = producer.take_commands() + consumer.take_commands()
    consumer.load(decode, [[1]])
    commands += consumer.take_commands()
    digests = [command.prompt.token_ids for command in commands]
    assert [digest.known for digest in digests] == [True] * 3
    assert digests == [kvferry.Tokens(IDS).digest()] * 3
    assert len(pickle.dumps(commands)) < 2000


def test_generated_tokens_follow_a_prompt_that_was_cut_short(arrive):
    request = arrive(TO_PREFILL)
    stop_after(request, 100)
    request.append_output_token_ids([7, 8])
    assert name_of(request, 98, 200).token_ids.tolist() == [98, 99, 7, 8]
    assert name_of(request, 101, 102).token_ids.tolist() == [8]
