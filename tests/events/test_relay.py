"""What routers hear while an engine publishes, loses batches, restarts and dies."""

import dataclasses
import os
import random
import socket
import subprocess
import sys
from contextlib import closing

import msgspec
import pytest

import kvferry
from harness import BINARY, ROOT, SMALL, wait_for
from harness.events import CLEARED, batch, decode, encode, removed, stored


def test_batches_pass_on_byte_for_byte_and_in_sequence(rig):
    publisher, router = rig.start()
    odd = {"new_field": {"a": [1.5, None]}, "extension": msgspec.msgpack.Ext(7, b"abc")}
    payloads = [
        batch(stored([2**64 - 1, -5])),
        batch(stored([b"\x01" * 32], -5, **odd), {"type": "BlockMoved", "to": "moon"}),
        batch(["BlockStored", [7], None, list(range(16)), 16, None], ["BlockPinned", 7]),
        encode([1.0, [removed([7])]]),
        encode([1.0, [], 3, "a later field"]),
        batch(stored(list(range(100, 20_000)))),
        batch(CLEARED),
    ]
    for payload in payloads:
        publisher.send(payload=payload)
        assert router.receive() == payload
    assert router.sequences == list(range(router.sequences[0], router.sequences[-1] + 1))
    rig.status(batches=len(payloads), malformed_batches=0, block_size_mismatches=0, clears=1)


def test_the_source_may_be_tcp_and_start_late(rig):
    rig.endpoints["source"], rig.endpoints["publish"] = (
        rig.endpoints["publish"],
        rig.endpoints["source"],
    )
    rig.attach()
    assert not rig.status()["source_connected"]
    rig.publisher().wait_subscribed().send(stored([1]))
    rig.router().until([1])


def test_a_router_gets_only_its_topic_and_hears_clears_under_it(rig):
    publisher, _ = rig.start(topic=b"kv@pod@model")
    ours, other = rig.router(topic=b"kv@"), rig.router(topic=b"other")
    rig.status(subscribers=3)
    publisher.send(stored([1]))
    assert ours.events() == [CLEARED]
    ours.until([1])
    rig.rank.close()
    assert (ours.events(), ours.topic) == ([CLEARED], b"kv@pod@model")
    assert not other.socket.poll(0)


def test_the_relays_own_batches_follow_the_engines_style(rig):
    publisher, router = rig.start()
    publisher.send(payload=batch(["BlockStored", [1], None, [0] * 16, 16, None], dp_rank=3))
    router.receive()
    rig.rank.close()
    assert decode(router.receive())[1:] == [[["AllBlocksCleared"]], 3]


def test_the_advertised_block_size_is_the_logical_one(rig):
    publisher, router = rig.start(dataclasses.replace(SMALL, tp_size=2, dcp_size=2))
    with closing(kvferry.subscribe(rig.sidecar.socket, "decode", timeout=30)) as stream:
        assert next(stream).block_size == rig.status()["block_size"] == 32
    publisher.send(stored([1], block_size=32), stored([2], kv_cache_spec_kind="mamba"))
    router.until([1, 2])
    assert rig.status()["block_size_mismatches"] == 0

    assert publisher.send(stored([3], block_size=16)) == router.receive()
    assert rig.status()["block_size_mismatches"] == 1
    assert "block size 16, but the engine's layout gives 32" in rig.sidecar.log()
    text = subprocess.check_output([BINARY, "status", "--socket", rig.sidecar.socket], text=True)
    assert "block size 32" in text and "1 events of another block size" in text


def test_a_killed_engine_is_cleared_and_its_successor_continues_the_sequence(rig):
    publisher = rig.publisher()
    events = kvferry.Events(**rig.endpoints)
    script = (
        "import sys, kvferry; from kvferry import Events, Layout\n"
        f"rank = kvferry.attach({rig.sidecar.socket!r}, engine_id='first', role='kv_consumer',"
        f" model='m', layout={SMALL!r}, num_blocks=4, events={events!r})\n"
        "sys.stdin.read()"
    )
    env = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, env=env) as engine:
        publisher.wait_subscribed().send(stored([1, 2]))
        router = rig.router()
        router.until([1, 2])
        engine.kill()
    assert router.events() == [CLEARED]
    rig.status(attached=False, stored_blocks=0)

    publisher.close()
    rig.attach(engine_id="second")
    rig.publisher().wait_subscribed().send(stored([3]))
    router.until([3])
    assert router.sequences == list(range(router.sequences[0], router.sequences[-1] + 1))


def test_a_publisher_that_goes_or_starts_again_is_cleared(rig):
    publisher, router = rig.start()
    publisher.send(stored([1]))
    router.until([1])
    publisher.sequence = 0
    publisher.send(stored([2]))
    assert router.events() == [CLEARED]
    router.until([2])
    publisher.close()
    assert router.events() == [CLEARED]
    rig.publisher().wait_subscribed().send(stored([3]))
    router.until([3])


def test_a_repeated_batch_is_passed_on_once(rig):
    publisher, router = rig.start()
    payload = publisher.send(stored([1]))
    publisher.sequence = 0
    publisher.send(payload=payload)
    assert [payload, publisher.send(stored([2]))] == [router.receive(), router.receive()]


@pytest.mark.parametrize("replays", [False, True])
def test_the_sequence_rises_and_the_view_is_true_after_a_sidecar_restart(rig, replays):
    publisher, router = rig.start(replays=replays)
    publisher.send(stored([1]), stored([2]))
    router.until([1, 2])
    before = router.sequences[-1]
    rig.sidecar.kill()
    publisher.send(removed([2]))
    rig.sidecar.start()
    publisher.wait_subscribed().send(stored([3]))
    assert router.events()[0] == CLEARED and router.sequences[-1] > before
    router.until([1, 3] if replays else [3])


def test_a_sidecar_that_is_stopped_clears_the_view(rig):
    publisher, router = rig.start()
    publisher.send(stored([1]))
    router.until([1])
    rig.sidecar.process.terminate()
    assert router.events() == [CLEARED]


@pytest.mark.parametrize("options", [{}, {"sglang": True}, {"replay_limit": 3}], ids=str)
def test_a_gap_is_mended_from_the_engines_replay(rig, options):
    publisher, router = rig.start(replays=True, **options)
    sent = [publisher.send(stored([n]), lost=0 < n < 9) for n in range(10)]
    assert [router.receive() for _ in sent] == sent
    rig.status(gaps_mended=1, gaps_cleared=0, clears=1)


def test_batches_from_before_the_relay_connected_come_without_waiting_for_another(rig):
    rig.publisher(replays=True).send(stored([1]))
    rig.attach()
    rig.router().until([1])


@pytest.mark.parametrize("replay", ["none", "forgotten", "absent"])
def test_a_gap_that_cannot_be_mended_clears_the_view(rig, replay):
    if replay == "absent":
        publisher = rig.publisher()
        rig.attach(source_replay=f"ipc://{rig.cluster.folder}/nobody")
        publisher.wait_subscribed()
        router = rig.router()
    else:
        publisher, router = rig.start(replays=replay == "forgotten")
    publisher.send(stored([1]))
    router.until([1])
    publisher.send(removed([1]), lost=True)
    publisher.history.clear()
    publisher.send(stored([2]))
    assert router.events() == [CLEARED]
    router.until([2])
    rig.status(gaps_mended=0, gaps_cleared=1)


def test_a_malformed_batch_is_counted_and_clears_the_view(rig):
    publisher, router = rig.start()
    good = batch(stored([1]))
    bad = [b"", b"\xc1", good[:-1], good + b"\0", encode({}), encode([1.0, 2]), b"\x91" * 100_000]
    bad += [b"\xdd\xff\xff\xff\xff", batch(stored([5]), {"type": "BlockRemoved"})]
    for payload in bad:
        publisher.send(payload=good)
        publisher.send(payload=payload)
        assert (router.receive(), router.events()) == (good, [CLEARED])
    publisher.send(payload=good)
    for frames in ([b"x"], [b"", b"short", good], [b"", bytes(8), good, b"more"]):
        publisher.socket.send_multipart(frames)
    assert [good, publisher.send(stored([2]))] == [router.receive(), router.receive()]
    rig.status(malformed_batches=len(bad) + 3, stored_blocks=2)


def test_damaged_batches_and_strangers_never_harm_the_relay(rig):
    publisher, router = rig.start()
    router.close()
    rng = random.Random(0)
    good = batch(stored([1, 2, 3], extra_keys=[None, ["a"], None]), removed([2]))
    for n in range(3000):
        damaged = bytearray(good)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(good))] = rng.randrange(256)
        publisher.send(payload=bytes(damaged))
        if n % 100 == 0:
            with closing(kvferry.subscribe(rig.sidecar.socket, "decode", timeout=30)) as stream:
                assert next(stream).snapshot
    host, port = rig.endpoints["publish"].removeprefix("tcp://").split(":")
    with socket.create_connection((host, int(port))) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n" * 8)
    publisher.send(CLEARED, stored([9]))
    handled = lambda relay: relay["batches"] + relay["malformed_batches"]  # noqa: E731
    wait_for(lambda: handled(rig.status()) == publisher.sequence, "every batch")
    rig.router().until([9])


def test_a_workers_batches_reach_zmq_and_grpc_alike(rig):
    rank = rig.attach(source=None, topic="kv")
    router = rig.router()
    with closing(kvferry.subscribe(rig.sidecar.socket, "decode", timeout=30)) as stream:
        assert next(stream).snapshot and router.events() == [CLEARED]
        payload = batch(stored([1]))
        rank.publish_events(payload)
        assert router.receive() == payload
        assert next(stream) == kvferry.EventBatch(router.sequences[-1], b"kv", payload, 16, False)
        rank.publish_events(bytes(17 << 20))
        assert decode(next(stream).payload)[1] == router.events() == [CLEARED]
    start = router.sequences[1]
    with closing(kvferry.subscribe(rig.sidecar.socket, "decode", start, timeout=30)) as stream:
        assert next(stream).payload == payload
    with pytest.raises(kvferry.Error, match="no engine of that id"):
        next(kvferry.subscribe(rig.sidecar.socket, "nobody", timeout=30))


def test_a_subscription_raises_at_its_timeout_and_when_its_sidecar_dies(rig):
    rig.attach(source=None)
    with pytest.raises(kvferry.Error, match=r"the timeout of 0\.2 s has passed"):
        list(kvferry.subscribe(rig.sidecar.socket, "decode", timeout=0.2))
    stream = kvferry.subscribe(rig.sidecar.socket, "decode")
    assert next(stream).snapshot
    rig.sidecar.kill()
    with pytest.raises(kvferry.Error, match="it closed the connection"):
        list(stream)


def test_a_batch_that_the_client_drops_clears_the_view(rig, monkeypatch):
    rank = rig.attach(source=None)
    router = rig.router()
    rank.publish_events(batch(stored([1])))
    router.until([1])
    with monkeypatch.context() as patch:
        patch.setattr("kvferry.client.rank.MAX_BACKLOG", 0)
        rank.publish_events(batch(removed([1])))
    rank.publish_events(batch(stored([2])))
    assert router.events() == [CLEARED]
    router.until([2])


def test_ranks_of_one_engine_share_a_relay(rig):
    publisher = rig.publisher()
    ranks = [rig.attach(dataclasses.replace(SMALL, tp_size=2, tp_rank=n)) for n in range(2)]
    publisher.wait_subscribed().send(stored([1]))
    router = rig.router()
    router.until([1])
    ranks[0].close()
    assert router.events() == [CLEARED]
    rig.status(attached=True, batches=1)


def test_bad_settings_are_refused_by_name_and_leave_nothing_attached(rig):
    file = f"{rig.cluster.folder}/file"
    open(file, "w").close()
    refusals = {
        "is not an endpoint": {"source": "inproc://events"},
        "port above 0": {"publish": "tcp://127.0.0.1:0"},
        "named twice": {"source": rig.endpoints["publish"]},
        "needs a source": {"source": None, "source_replay": f"ipc://{file}"},
        "cannot bind tcp": {"publish": f"tcp://{rig.sidecar.address}"},
        "cannot bind ipc": {"replay": f"ipc://{file}"},
    }
    for message, changes in refusals.items():
        with pytest.raises(kvferry.Error, match=message):
            rig.attach(**changes)
    status = rig.sidecar.status()
    assert status["ranks"] == status["relays"] == [] and os.path.exists(file)

    rank = rig.attach()
    with pytest.raises(kvferry.Error, match="no source"):
        rank.publish_events(batch())
    with pytest.raises(kvferry.Error, match='attached engine "decode"'):
        rig.attach(engine_id="another")
