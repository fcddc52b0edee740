"""A burst of long prompts arrives whole, or is refused by a limit that names itself."""

import numpy as np

import kvferry
from harness import wait_for
from harness.reuse import PATIENT, Engine

TOKENS = 128_000
#: Its pages are as small as can be, since only the prompts' ids and keys matter here.
THIN = kvferry.Layout(layers=1, heads=1, block_tokens=128, cell_bytes=8, format="bfloat16")
BLOCKS = TOKENS // THIN.block_tokens


def burst(count):
    """The blocks and the token ids of so many prompts."""
    return [(np.arange(BLOCKS) + n * BLOCKS, np.arange(TOKENS) + n) for n in range(count)]


def engine(cluster, prompts, **flags):
    sidecar = cluster.sidecar(transport="tcp", stall_timeout="5m", **flags)
    return Engine(cluster, sidecar, layout=THIN, num_blocks=len(prompts) * BLOCKS)


def fetch_at_once(asker, source, prompts):
    """Shares are taken in order, so it first waits for the last. Returns what fell short."""
    wait_for(lambda: asker.lookup(prompts[-1][1], [source.source]), "the last share", 120)
    asker.sidecar.freeze()
    fetches = [asker.rank.fetch(str(n), *one, [source.source]) for n, one in enumerate(prompts)]
    asker.sidecar.thaw()
    outcomes = [fetch.result(60) for fetch in fetches]
    return [outcome for outcome in outcomes if outcome.valid_tokens < TOKENS]


def test_a_whole_pool_of_long_prompts_is_shared_and_fetched_at_once(cluster):
    prompts = burst(96)
    source, asker = (engine(cluster, prompts, **PATIENT) for _ in range(2))
    # A frozen sidecar reads nothing, so the whole burst waits in the rank on any machine.
    source.sidecar.freeze()
    assert all([source.rank.share(*one) for one in prompts])
    source.sidecar.thaw()
    assert fetch_at_once(asker, source, prompts) == []


def test_a_burst_of_long_questions_does_not_pass_for_the_silence_of_their_source(cluster):
    far, near = cluster.network(2).hosts
    prompts = burst(40)
    source = engine(cluster, prompts, **far.flags)
    asker = engine(cluster, prompts, **near.flags, lookup_timeout="1s")
    for one in prompts:
        source.rank.share(*one)
    # One question takes 0.06 s on this link, and all of them take far longer than the timeout.
    near.shape("front", "tbf rate 16mbit burst 32k latency 100ms")
    assert fetch_at_once(asker, source, prompts) == []


def test_what_is_beyond_the_limit_is_refused_by_name(cluster, caplog):
    prompts = burst(1)
    source = engine(cluster, prompts)
    source.sidecar.freeze()
    shared = [source.rank.share(*prompts[0]) for _ in range(80)]
    assert all(shared[:64]) and not any(shared[-8:])
    outcome = source.rank.fetch("r", *prompts[0]).result(30)
    assert outcome.reason == "overloaded" and "64 MiB" in outcome.message
    assert "refused as overloaded, 1 so far: reuse may have 64 MiB" in caplog.text
    source.sidecar.thaw()
    wait_for(lambda: source.rank.share(*prompts[0]), "the backlog to shrink")


def test_a_message_arrives_that_takes_longer_than_making_a_new_connection(cluster):
    far, near = cluster.network(2).hosts
    prompts = burst(8)
    blocks, tokens = (np.concatenate(part) for part in zip(*prompts, strict=True))
    source = engine(cluster, prompts, **far.flags)
    asker = engine(cluster, prompts, **near.flags, lookup_timeout="5s")
    source.rank.share(blocks, tokens)
    wait_for(lambda: asker.lookup(tokens, [source.source]), "the share", 120)
    # Its keys take two seconds on this link, and each ping waits behind them.
    near.shape("front", "tbf rate 4mbit burst 16k latency 50ms")
    outcome = asker.rank.fetch("r", blocks, tokens, [source.source]).result(120)
    assert outcome.valid_tokens == len(tokens), outcome
