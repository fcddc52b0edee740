"""Shared blocks are not pinned, so an engine's kernels may overwrite them under a gather."""

from dataclasses import replace
from functools import partial

import pytest

import kvferry
from gpu.exact import LONG, SHORT
from harness import CANARY, wait_for
from harness.churn import FOREIGN
from harness.reuse import PATIENT, Engine, prompt

TRANSPORTS = ["local", "tcp", "nixl"]
#: Slots of 64 KiB make a fetch take thousands of steps, and no timer ends it while it is frozen.
THROTTLED = PATIENT | {"staging_size": "1MiB", "stall_timeout": "60s"}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_prefix_arrives_exact_up_to_an_evicted_block(rig, transport):
    far, near = rig.ends(transport, **PATIENT)
    for theirs, ours in [(LONG, LONG), (SHORT, replace(SHORT, order="LBNHC", block_tokens=32))]:
        source = Engine(rig, far, "kv_producer", theirs, attach=rig.rank)
        asker, token_ids = Engine(rig, near, "kv_consumer", ours, attach=rig.rank), prompt(1000)
        blocks = source.serve(token_ids)
        asker.sees(token_ids, [source.source])
        outcome = asker.fetch(token_ids, [source.source])
        assert (outcome.valid_tokens, outcome.transport) == (992, transport)
        source.compute(prompt(16), blocks=[blocks[8]])
        assert asker.fetch(token_ids, [source.source]).valid_tokens == 128
    rig.wait_idle()


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_no_other_prompts_byte_arrives_after_an_eviction_mid_fetch(rig, transport, busy):
    """On a busy GPU a gather waits for its turn, and the overwriting kernel may get in first."""
    ends = rig.ends(transport, **THROTTLED)
    size = 128 << 20
    bulk = rig.bulk(ends, 32 << 10, size, size, reuse=True, process="kv_consumer")
    source, asker, token_ids = bulk.producer, bulk.consumer, bulk.token_ids
    sources = [kvferry.new_source(source.engine_id, [source.address])]
    block_tokens = asker.layout.block_tokens

    def fetch(spared):
        """Evicts all but that many blocks under a fetch, whose source's sidecar is frozen for it.

        Returns the outcome, unless the freeze came too late to be sure that gathers were to come.
        """
        source.stamp()
        asker.fill(CANARY)
        source.share(bulk.source, token_ids)
        on_offer = lambda: asker.lookup(token_ids, sources).result(30)  # noqa: E731
        wait_for(lambda: on_offer() == len(token_ids), "the prompt to be on offer")
        pools, overwrite = (source.index, asker.index), (bulk.source[spared:], FOREIGN, CANARY)
        with rig.busy(busy):
            asker.engine.evict_under_fetch(
                *pools, ends[0].pid, *overwrite, bulk.target, token_ids, sources
            )
            ends[0].freeze()
            landed = asker.share_landed(CANARY)
            ends[0].thaw()
            outcome = asker.result("fetch", 60)
        print(f"{landed:.0%} had landed at the eviction: {outcome}")
        source.evict(bulk.source)
        assert outcome.status == "fetched", outcome
        rig.wait_idle()
        blocks = outcome.valid_tokens // block_tokens
        assert asker.has_stamps(bulk.target[:blocks], bulk.source[:blocks]), outcome
        assert not asker.has_any(FOREIGN), outcome
        # The other three quarters are more than the slots and the sockets can hold.
        return outcome if 0 < landed <= 1 / 4 else None

    for spared in (0, len(bulk.source) // 8):
        outcome = wait_for(partial(fetch, spared), "a fetch to be frozen in its first quarter", 60)
        assert outcome.reason == "evicted", outcome
        assert spared * block_tokens <= outcome.valid_tokens < len(token_ids), outcome


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_prefix_is_kept_from_a_gpu_and_comes_back_exact_in_another_shape(rig, transport):
    # Slots of 64 KiB make a block cross in several pieces.
    far, near = rig.ends(transport, **PATIENT, cache_size="256MiB", staging_size="1MiB")
    for theirs, ours in [(LONG, LONG), (SHORT, replace(SHORT, order="LBNHC", block_tokens=32))]:
        source, token_ids = Engine(rig, far, "kv_producer", theirs, attach=rig.rank), prompt(1000)
        source.keep(token_ids)
        source.forget()
        asker = Engine(rig, near, "kv_consumer", ours, attach=rig.rank)
        assert asker.fetch(token_ids, [source.source]).valid_tokens == 992
    rig.wait_idle()
