"""Reuse between vLLM's real schedulers, through real sidecars. test_schedulers.py runs these."""

import pkgutil
import random
from types import SimpleNamespace

import pytest
from rig import tiny
from rig.engine import TO_PREFILL
from rig.fleet import LONG_TTL, PATIENT
from rig.pair import both, new_prompt
from rig.stepped import BLOCK, answer
from torch.nn import Module
from vllm.distributed.kv_events import BlockStored
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
from vllm.v1.request import RequestStatus

import kvferry
from harness import free_port, wait_for
from kvferry import tensors
from kvferry.vllm.patches import Need, Patch
from kvferry.vllm.worker import loaded

pytest_plugins = ["rig.pair"]


def reusing(pair, role="kv_both", policy="fail", extra=None, flags=None, **options):
    """An engine with reuse, whose peers reach it through its `proxy`."""
    flags = {"transport": "tcp", "lease_ttl": LONG_TTL} | PATIENT | (flags or {})
    sidecar = pair.cluster.sidecar(start=False, **flags)
    proxy = pair.cluster.proxy(sidecar)
    sidecar.flags["advertise"] = proxy.address
    sidecar.start()
    extra = {"reuse": True, "reuse_min_tokens": BLOCK} | (extra or {})
    engine = pair.engine(role, policy, sidecar=sidecar, extra=extra, **options)
    engine.proxy = proxy
    engine.hint = {"kvferry_sources": [kvferry.new_source(None, [proxy.address])]}
    return engine


def rest(pair):
    """Until the engines have stopped stepping, and their sidecars have read all that they sent."""
    pair.until(lambda: all(engine.idle() for engine in pair.engines))
    for engine in pair.engines:
        # A rank's messages are handled in order, and this one is answered.
        engine.rank.lookup(range(BLOCK), engine.hint["kvferry_sources"]).result()


def hold(pair, engine, prompt, max_tokens=1, **fields):
    """Leaves the prompt and its answer in the engine's cache."""
    pair.serves(engine, engine.add(prompt, None, max_tokens, **fields))
    rest(pair)
    return prompt + answer(prompt, max_tokens)


def takes(pair, asker, params, prompt, **fields):
    """How many of the prompt's tokens the asker did not have to compute."""
    return len(prompt) - pair.serves(asker, asker.add(prompt, params, **fields))


def whole(tokens):
    return tokens - tokens % BLOCK


@pytest.mark.parametrize("multi", [False, True], ids=["alone", "MultiConnector"])
@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "at once"])
def test_prefill_computes_only_what_is_new_in_each_turn(pair, overlap, multi):
    prefill, decode = (reusing(pair, role, multi=multi) for role in ("kv_producer", "kv_consumer"))
    identity, history = pair.identity(prefill), []
    # The second prompt and the third answer end on a block's end.
    for new, generated in ((21, 35), (8, 41), (3, 36), (10, 20)):
        prompt = history + new_prompt(new)
        short, long = both(identity) if overlap else (TO_PREFILL, None)
        first = prefill.add(prompt, short)
        ticket = long or pair.finish(prefill, first).kv_transfer_params
        assert pair.serves(decode, decode.add(prompt, ticket, generated)) == 1
        # An answer's last token has been through no forward pass.
        assert pair.serves(prefill, first) == len(prompt) - whole(max(0, len(history) - 1))
        history = prompt + answer(prompt, generated)
        rest(pair)
    assert prefill.stats["fetches/fetched/none"] == 3 and not prefill.stats["tokens/cut_short"]


def test_only_the_same_history_salt_adapter_and_model_are_reused(pair, tmp_path):
    source, asker = reusing(pair), reusing(pair)
    folders = (tiny.save_lora(tmp_path / str(n), "layers.0", n // 2) for n in range(3))
    folder, copy, another = map(str, folders)
    adapter = {"lora_request": LoRARequest("a", 1, folder)}
    plain = hold(pair, source, new_prompt(3 * BLOCK), 2 * BLOCK + 1)
    salted = hold(pair, source, new_prompt(3 * BLOCK), cache_salt="mine")
    adapted = hold(pair, source, new_prompt(3 * BLOCK), **adapter)
    for prompt, fields, tokens in (
        (plain, {"cache_salt": "mine"}, 0),
        (plain, adapter, 0),
        ([*plain[: 4 * BLOCK - 1], 1, *plain[4 * BLOCK :]], {}, 3 * BLOCK),
        (plain, {}, 5 * BLOCK),
        (salted, {}, 0),
        (salted, {"cache_salt": "yours"}, 0),
        (salted, {"cache_salt": "mine"}, 3 * BLOCK),
        (adapted, {}, 0),
        (adapted, {"lora_request": LoRARequest("a", 1, another)}, 0),
        (adapted, {"lora_request": LoRARequest("b", 2, copy)}, 3 * BLOCK),
    ):
        assert takes(pair, asker, source.hint, prompt, **fields) == tokens, fields
    assert takes(pair, reusing(pair, extra={"model": "another"}), source.hint, plain) == 0


@pytest.mark.parametrize("lookahead", [1, 3])
def test_a_drafters_block_is_reused_only_with_the_tokens_that_follow_it(pair, lookahead):
    source, asker = (reusing(pair, lookahead=lookahead) for _ in range(2))
    for changed, tokens in ((lookahead - 1, 2 * BLOCK), (lookahead, 3 * BLOCK)):
        prompt = hold(pair, source, new_prompt(4 * BLOCK))
        prompt[3 * BLOCK + changed] = 1
        assert takes(pair, asker, source.hint, prompt) == tokens


def test_each_routers_hint_is_followed_and_a_bad_one_is_passed_over(pair):
    source, asker = reusing(pair), reusing(pair)
    host, port = source.proxy.address.split(":")
    payload = {"source_control_endpoint": f"tcp://{host}:{port}", "block_hashes": [1]}
    actions = [{"action_type": "kv.fetch", "payload": payload}]
    envelope = KvHintsEnvelope("0.1", "m", [KvHintAction("a", "kv.fetch", "1.0", payload)])
    for params, fields in (
        ({"remote_kv_source": {"remote_host": host, "remote_port": int(port)}}, {}),
        ({"router_hint": payload}, {}),
        ({"kv_hint": {"actions": actions}}, {}),
        (None, {"kv_hints": envelope}),
    ):
        prompt = hold(pair, source, new_prompt(2 * BLOCK))
        assert takes(pair, asker, params, prompt, **fields) == 2 * BLOCK
    for params in (
        {"remote_kv_source": {"remote_host": host, "remote_port": free_port()}},
        {"remote_kv_source": {"remote_host": host, "remote_port": "\ud800"}, "router_hint": 7},
        {"kvferry_sources": [None, {"kvferry": []}], "kv_hint": {"actions": [1]}},
    ):
        assert takes(pair, asker, params, new_prompt(2 * BLOCK + 1)) == 0


def test_a_fetch_is_skipped_where_it_would_save_little_or_cannot_be_used(pair):
    source, asker = reusing(pair), reusing(pair, extra={"reuse_min_tokens": 3 * BLOCK})
    prompt = hold(pair, source, new_prompt(5 * BLOCK))
    assert takes(pair, asker, source.hint, prompt, sampling={"prompt_logprobs": 0}) == 0
    for shared, tokens in ((2, 0), (3, 3 * BLOCK)):
        prompt = hold(pair, source, new_prompt(shared * BLOCK)) + new_prompt(3 * BLOCK)
        assert takes(pair, asker, source.hint, prompt) == tokens
    assert asker.stats["tokens/fetched"] == 3 * BLOCK


def test_fetched_blocks_are_cached_announced_and_shared_again(pair):
    source, asker, third = reusing(pair), reusing(pair), reusing(pair)
    manager, events = asker.scheduler.kv_cache_manager, []
    manager.enable_kv_cache_events = manager.block_pool.enable_kv_cache_events = True
    asker.scheduler.kv_event_publisher.publish = lambda batch: events.extend(batch.events)
    prompt = hold(pair, source, new_prompt(4 * BLOCK))
    names = [asker.add(prompt, source.hint) for _ in range(3)]
    assert [pair.serves(asker, name) for name in names] == [1, 1, 1]
    assert asker.stats["tokens/fetched"] == 4 * BLOCK
    stored = [token for one in events if isinstance(one, BlockStored) for token in one.token_ids]
    assert stored == prompt[: 4 * BLOCK]
    rest(pair)
    assert takes(pair, third, asker.hint, prompt) == 4 * BLOCK


def start_fetch(pair, source, asker, prompt):
    source.proxy.allow(data=0)
    name = asker.add(prompt, source.hint)
    request = asker.scheduler.requests[name]
    pair.until(lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    pair.until(source.proxy.held)
    return name


@pytest.mark.parametrize("fault", ["killed", "frozen"])
@pytest.mark.parametrize("cached", [0, 2 * BLOCK])
def test_a_source_lost_mid_fetch_fails_no_request_under_the_policy_fail(pair, fault, cached):
    source, asker = reusing(pair), reusing(pair, flags={"stall_timeout": "1s"})
    prompt = hold(pair, source, new_prompt(12 * BLOCK))
    if cached:
        hold(pair, asker, prompt[:cached])
    name = start_fetch(pair, source, asker, prompt)
    if fault == "killed":
        source.sidecar.kill()
        source.proxy.cut()
    else:
        source.sidecar.freeze()
    assert pair.serves(asker, name) == len(prompt) - cached
    assert asker.stats["tokens/cut_short"] == 12 * BLOCK - cached
    # No block was left in the prefix cache unwritten.
    assert takes(pair, asker, None, prompt) == 12 * BLOCK
    source.sidecar.restart()


def test_blocks_that_change_between_the_lookup_and_the_fetch_are_computed(pair):
    source, asker = reusing(pair, blocks=12), reusing(pair)
    prompt = hold(pair, source, new_prompt(8 * BLOCK))
    name = asker.add(prompt, source.hint)
    request, connector = asker.scheduler.requests[name], asker.scheduler.connector
    wait_for(lambda: connector.get_num_new_matched_tokens(request, 0) == (8 * BLOCK, True))
    pair.engines.remove(asker)
    hold(pair, source, new_prompt(7 * BLOCK))
    pair.engines.append(asker)
    # vLLM gives up a prompt's last blocks first.
    assert pair.serves(asker, name) == len(prompt) - 5 * BLOCK
    assert (asker.stats["tokens/fetched"], asker.stats["tokens/cut_short"]) == (80, 48)


def test_a_request_aborted_mid_fetch_gets_its_blocks_back(pair):
    source, asker = reusing(pair), reusing(pair)
    prompt = hold(pair, source, new_prompt(8 * BLOCK))
    name = start_fetch(pair, source, asker, prompt)
    assert not source.pinned()
    asker.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
    pair.settle()
    assert asker.stats["fetches/cancelled/none"] == 1
    source.proxy.open()
    assert takes(pair, asker, source.hint, prompt) == 8 * BLOCK


def test_an_engine_whose_own_sidecar_is_frozen_soon_stops_waiting_for_lookups(pair):
    engine = reusing(pair)
    engine.sidecar.freeze()
    assert takes(pair, engine, engine.hint, new_prompt(2 * BLOCK)) == 0
    name = engine.add(new_prompt(2 * BLOCK), engine.hint)
    engine.step()
    assert engine.computed[name] == 2 * BLOCK
    engine.sidecar.thaw()


@pytest.mark.parametrize(
    ("length", "lookahead", "computed"), [(69, 0, 5), (64, 0, 1), (69, 1, 5), (65, 3, 17)]
)
def test_a_spent_ticket_takes_what_prefill_still_has(pair, length, lookahead, computed):
    prefill = reusing(pair, "kv_producer", lookahead=lookahead)
    first, second = (
        reusing(pair, "kv_consumer", "recompute", lookahead=lookahead) for _ in range(2)
    )
    prompt = new_prompt(length)
    ticket = pair.ticket(prefill, prompt)
    pair.serves(first, first.add(prompt, ticket))
    rest(pair)
    assert pair.serves(second, second.add(prompt, ticket)) == computed
    assert second.stats["loads/recompute/lease_gone"] == 1


@pytest.mark.parametrize("connector", [False, True], ids=["its own", "the connector's too"])
def test_a_reset_unshares_everything_even_on_an_idle_engine(pair, connector):
    source, asker = reusing(pair), reusing(pair)
    prompt = hold(pair, source, new_prompt(3 * BLOCK))
    assert source.scheduler.reset_prefix_cache(reset_connector=connector)
    rest(pair)
    assert takes(pair, asker, source.hint, prompt) == 0
    assert takes(pair, asker, source.hint, hold(pair, source, new_prompt(BLOCK))) == BLOCK


def test_everything_is_unshared_before_a_worker_loses_its_pages(pair):
    source, asker = reusing(pair), reusing(pair)
    prompt = hold(pair, source, new_prompt(BLOCK))
    source.connector.unregister_kv_caches()
    assert not source.shared
    source.connector.restore_kv_caches()
    assert takes(pair, asker, source.hint, prompt) == 0
    assert takes(pair, asker, source.hint, hold(pair, source, new_prompt(BLOCK))) == BLOCK


_NEEDS = (Need.ENGINE, Need.WORKER, Need.REUSE)
# Every class has a constructor.
_WRAPPED = [one.target for one in Patch if one.need in _NEEDS and one.method != "__init__"]
_CALLED = [f"vllm.v1.worker.gpu_worker:Worker.{name}_weights" for name in ("reload", "update")]


@pytest.mark.parametrize("name", _WRAPPED + _CALLED, ids=lambda name: name.partition(":")[2])
def test_a_vllm_that_has_renamed_a_wrapped_method_is_refused_at_start(pair, monkeypatch, name):
    owner, _, method = name.rpartition(".")
    for kind in pkgutil.resolve_name(owner).__mro__[:-1]:
        if method in vars(kind):
            monkeypatch.delattr(kind, method)
    with pytest.raises(kvferry.Error, match=f"needs .*{method}.* lacks"):
        reusing(pair)


def test_an_engine_whose_rank_has_slept_shares_and_fetches_again(pair):
    prefill, decode = (reusing(pair, role) for role in ("kv_producer", "kv_consumer"))
    old = new_prompt(2 * BLOCK + 1)
    pair.serves(decode, decode.add(old, pair.ticket(prefill, old), 2 * BLOCK))
    old += answer(old, 2 * BLOCK)
    own = hold(pair, prefill, new_prompt(2 * BLOCK))
    # This is how vLLM goes to sleep. Its workers must not be stepped until they have woken.
    executor = SimpleNamespace(collective_rpc=lambda *_, **__: None)
    core = SimpleNamespace(scheduler=prefill.scheduler, model_executor=executor)
    assert EngineCore.reset_prefix_cache(core) and prefill.idle()
    prefill.connector.unregister_kv_caches()
    assert takes(pair, decode, None, own) == 0
    prefill.connector.restore_kv_caches()
    assert takes(pair, prefill, None, old) == 4 * BLOCK
    assert takes(pair, decode, None, hold(pair, prefill, new_prompt(BLOCK))) == BLOCK


def test_a_gpus_runner_zeroes_no_block_before_it_is_evicted(pair, monkeypatch):
    from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    class Runner:
        """It stops at the first thing that vLLM's code asks of it, other than the hooks."""

        execute_model = GPUModelRunner.execute_model
        kv_connector = object.__new__(ActiveKVConnector)

        def __getattr__(self, _):
            raise InterruptedError(engine.shared & set(table))

    runner = Runner()
    monkeypatch.setattr(loaded, "worker", SimpleNamespace(model_runner=runner, get_model=Module))
    engine = reusing(pair, blocks=4, multi=True)
    vars(runner.kv_connector).update(kv_connector=engine.worker, _disabled=False)
    hold(pair, engine, new_prompt(3 * BLOCK))
    name = engine.add(new_prompt(3 * BLOCK), sampling={"skip_reading_prefix_cache": True})
    step = engine.scheduler.schedule()
    (table,) = engine.scheduler.kv_cache_manager.get_block_ids(name)
    assert engine.shared & set(table)

    with pytest.raises(InterruptedError, match=r"set\(\)"):
        runner.execute_model(step)
    engine.run(step)


def test_a_share_waits_for_the_device_and_keeps_an_idle_engine_stepping(pair, monkeypatch):
    device = SimpleNamespace(caught_up=False)
    monkeypatch.setattr(tensors, "fence", lambda _: lambda: device.caught_up)
    source = reusing(pair, blocks=8)
    monkeypatch.undo()
    asker, prompt = reusing(pair), new_prompt(6 * BLOCK + 1)
    pair.serves(source, source.add(prompt))
    # This takes the last two of its whole blocks, whose share is still waiting.
    pair.serves(source, source.add(new_prompt(3 * BLOCK + 1)))
    for _ in range(9):
        source.step()
    assert not asker.rank.lookup(prompt, source.hint["kvferry_sources"]).result()
    assert not source.idle()
    device.caught_up = True
    rest(pair)
    assert takes(pair, asker, source.hint, prompt) == 4 * BLOCK


def test_sharing_leaves_the_free_blocks_as_they_are(pair):
    engines = [reusing(pair, blocks=12, extra={"reuse": reuse}) for reuse in (False, True)]
    for engine in engines:
        engine.free = []
        for seed in (1, 2, 1, 3):
            prompt = random.Random(seed).choices(range(3, 500), k=3 * BLOCK + seed)
            pair.serves(engine, engine.add(prompt, None, 2 * BLOCK))
            pair.settle()
            queue = engine.scheduler.kv_cache_manager.block_pool.free_block_queue
            engine.free.append([block.block_id for block in queue.get_all_free_blocks()])
    assert engines[1].shared and engines[0].free == engines[1].free


def test_small_caches_that_preempt_and_fetch_from_each_other_stay_right(pair):
    """The stand-in model checks every slot, and that no shared block is written."""
    engines, rng = (
        [reusing(pair, policy="recompute", blocks=20) for _ in range(2)],
        random.Random(0),
    )
    hint = {"kvferry_sources": [engine.hint["kvferry_sources"][0] for engine in engines]}
    histories, requests = [new_prompt(BLOCK) for _ in range(4)], []
    for _ in range(12):
        running = []
        for history in histories:
            engine, count = rng.choice(engines), rng.randrange(2, 50)
            keep = rng.randrange(len(history) // 2, len(history) + 1)
            prompt = history[: min(keep, 130)] + new_prompt(rng.randrange(1, 40))
            name = engine.add(prompt, hint, count)
            requests.append(engine.scheduler.requests[name])
            running.append((engine, name))
            history[:] = prompt + answer(prompt, count)
        for engine, name in running:
            pair.serves(engine, name)
    assert all(engine.stats["tokens/fetched"] for engine in engines)
    assert any(request.num_preemptions for request in requests)
