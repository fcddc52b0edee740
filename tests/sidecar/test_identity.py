"""Pages go only between ranks with the same model and settings, and a rank can take others."""

import json
import subprocess

import pytest

import kvferry
from harness import BINARY, SMALL, Handoff, wait_for
from harness.reuse import PATIENT, Engine, engines, prompt
from harness.routes import ROUTES, every_route
from kvferry.v1 import worker_pb2 as pb

PLAIN = {"dtype": "bfloat16", "rope.type": '"default"'}
YARN = {"dtype": "bfloat16", "rope.type": '"yarn"', "rope.factor": "4.0"}
LARGEST = {f"{n:0256}": "é" * 128 for n in range(4096)}


def pair(cluster, route="tcp", settings=PLAIN):
    ranks = cluster.pair(route, lease_ttl="120s")
    for rank in ranks:
        assert rank.rename("old", settings)
    return ranks


def hand_off(producer, consumer, **options):
    handoff = Handoff(producer, consumer, 100, **options).offered()
    handoff.check_loaded(handoff.load())


def refused(producer, consumer, **options):
    """The message of a load that must move nothing."""
    handoff = Handoff(producer, consumer, 100, **options).offered()
    outcome = handoff.load().result(30)
    assert (outcome.reason, outcome.valid_tokens) == ("incompatible", 0), outcome
    assert handoff.released() == "released" and handoff.canary_lives()
    return outcome.message


@pytest.mark.parametrize("route", ["local", *ROUTES])
def test_other_settings_are_named_and_nothing_is_written(cluster, route):
    ranks = producer, consumer = pair(cluster, route)
    # From here on the consumer knows the roster, and so may fetch early.
    hand_off(*ranks)
    assert producer.rename("old", YARN)
    for _ in ("with a stale roster", "with a fresh one"):
        assert refused(*ranks) == (
            "the setting `rope.factor` differs: the producer has `4.0` and the consumer has it "
            'unset; the setting `rope.type` differs: the producer has `"yarn"` and the consumer '
            'has `"default"`; pair only engines that compute alike'
        )
    assert consumer.rename("old", dict(reversed(YARN.items())))
    hand_off(*ranks)
    assert consumer.rename("old", PLAIN)
    assert "the producer has `4.0`" in refused(*ranks)


@pytest.mark.parametrize("route", ["local", "tcp"])
def test_other_weights_are_named(cluster, route):
    ranks = _, consumer = pair(cluster, route)
    assert consumer.rename("new", PLAIN)
    weights = "the weights differ: for model the producer has `old` and the consumer has `new`"
    assert weights in (message := refused(*ranks)) and "setting" not in message
    assert consumer.rename("new", PLAIN | {"dtype": "float16"})
    assert weights in (message := refused(*ranks)) and "`float16`" in message


def test_identities_are_compared_strictly(cluster):
    sidecar = cluster.sidecar(transport="tcp")
    producer = cluster.attach(sidecar, "kv_producer", settings={"ab": "c"})
    for settings in (None, {"a": "bc"}, {"ab": "c", "d": ""}, {"ab": "c "}):
        refused(producer, cluster.attach(sidecar, "kv_consumer", settings=settings))
    hand_off(
        cluster.attach(sidecar, "kv_producer"), cluster.attach(sidecar, "kv_consumer", settings={})
    )


def test_one_rank_of_another_identity_spoils_its_engine(cluster):
    far, near = (cluster.sidecar(transport="tcp", **PATIENT) for _ in range(2))
    wide = kvferry.Layout(**vars(SMALL) | {"tp_size": 2})
    source, asker = Engine(cluster, far, "kv_producer", wide), Engine(cluster, near)
    assert source.ranks[1].rename("test-model", YARN)
    tokens = prompt(64)
    blocks = source.serve(tokens)
    ticket = kvferry.new_ticket(source.name, [far.address] * 2, 64)
    for rank in source.ranks:
        rank.offer("r", ticket, blocks, tokens)
    asker.clear()
    outcome = asker.rank.load("r", ticket, blocks, tokens).result(30)
    assert outcome.reason == "incompatible" and "yarn" in outcome.message
    asker.check_untouched(blocks)
    assert asker.fetch(tokens, source.source).valid_tokens == 0


def test_the_largest_settings_travel_only_to_explain_a_mismatch(cluster):
    ranks = producer, consumer = pair(cluster, settings=LARGEST)
    proxy = cluster.proxy(producer.sidecar)
    for _ in range(2):
        hand_off(*ranks, address=proxy.address)
    assert proxy.passed["control"] + proxy.passed["requests"] < 20_000
    assert consumer.rename("old")
    message = refused(*ranks, address=proxy.address)
    assert message.count("the setting") == 8 and "so do 4088 more" in message
    assert proxy.passed["control"] > 2 << 20


def test_values_stay_text(cluster):
    ranks = producer, consumer = pair(cluster)
    assert producer.rename("a\nERROR b", {"c\r\x1b[2J": "d\nERROR e"})
    assert (message := refused(*ranks)).isprintable() and r"`d\nERROR e`" in message
    for log in (producer.sidecar.log(), consumer.sidecar.log()):
        assert "\nERROR" not in log and "\x1b[2J" not in log


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("", None, "model must name the weights"),
        ("m" * 1025, None, "model must name the weights"),
        (None, None, "model must be text, not NoneType"),
        ("m", [("a", "b")], "must map names to values"),
        ("m", LARGEST | {"one": "more"}, "4097 entries; the limit is 4096"),
        ("m", {"n" * 257: ""}, "name of the setting 'nnn.* 257 bytes"),
        ("m", {"a": "é" * 129}, "value of the setting 'a' has 258 bytes"),
        ("m", {"a": 1}, "value of the setting 'a' must be text, not int"),
        ("m", {b"a": "b"}, "must be text, not bytes"),
        ("m", {"a": "\ud800"}, "UTF-8"),
    ],
    ids=range(10),
)
def test_a_bad_identity_is_refused_and_changes_nothing(cluster, model, settings, words):
    producer, consumer = cluster.pair("local")
    handoff = Handoff(producer, consumer, 40).offered()
    with pytest.raises(kvferry.Error, match=words):
        cluster.attach(producer.sidecar, "kv_producer", model=model, settings=settings)
    with pytest.raises(kvferry.Error, match=words):
        producer.rename(model, settings)
    handoff.check_loaded(handoff.load())


def test_the_sidecar_has_the_same_bounds(cluster, monkeypatch):
    monkeypatch.setattr("kvferry.client.rank.read_identity", lambda _, settings: settings)
    sidecar = cluster.sidecar(transport="tcp")
    for options, words in (
        ({"model": ""}, "model must name the weights"),
        ({"settings": LARGEST | {"one": "more"}}, "4097 entries; the limit is 4096"),
        ({"settings": {"a": "b" * 257}}, 'setting "a" has over 256 bytes'),
        ({"settings": {"a" * 257: "b"}}, "has over 256 bytes"),
    ):
        with pytest.raises(kvferry.Error, match=words):
            cluster.attach(sidecar, "kv_producer", **options)


def test_a_sidecar_that_ignores_settings_is_refused(cluster, monkeypatch):
    receive = kvferry.client.stream.Stream.receive

    def without_identity(*arguments):
        message = pb.SidecarMessage.FromString(receive(*arguments))
        message.attached.ClearField("identity")
        return message.SerializeToString()

    sidecar = cluster.sidecar(transport="tcp")
    monkeypatch.setattr(kvferry.client.stream.Stream, "receive", without_identity)
    with pytest.raises(kvferry.Error, match=r"too old .*; upgrade it"):
        cluster.attach(sidecar, "kv_producer", settings=PLAIN)
    # A status comes on the same kind of stream.
    monkeypatch.undo()
    wait_for(lambda: not sidecar.status()["ranks"], "the rank to detach")


def test_status_shows_identities(cluster):
    sidecar = cluster.sidecar(transport="tcp")
    for settings in (PLAIN, PLAIN, YARN):
        cluster.attach(sidecar, "kv_producer", settings=settings)
    command = [BINARY, "status", "--json", "--socket", sidecar.socket]
    ranks = json.loads(subprocess.check_output(command, timeout=30))["ranks"]
    assert ranks == sidecar.status()["ranks"]
    ranks.sort(key=lambda rank: len(rank["settings"]))
    assert [rank["settings"] for rank in ranks] == [PLAIN, PLAIN, YARN]
    first, second, third = (bytes.fromhex(rank["identity"]) for rank in ranks)
    assert first == second != third and len(first) == 8


@pytest.mark.parametrize("route", ["local", "tcp"])
def test_reuse_finds_only_its_own_identity(cluster, route):
    source, asker = engines(cluster, route)
    tokens = prompt(64)
    source.serve(tokens)
    with kvferry.Finder(asker.sidecar.socket, asker.name) as finder:
        asker.sees(tokens, source.source)
        for model, settings, found in (
            ("test-model", YARN, 0),
            ("other", None, 0),
            ("test-model", None, 64),
        ):
            assert asker.rank.rename(model, settings)
            assert finder.lookup(tokens, source.source).result(30).tokens == found
            assert asker.lookup(tokens, source.source) == found
            assert asker.fetch(tokens, source.source).valid_tokens == found


def test_a_rename_ends_shares_and_a_spent_ticket_fetches_only_new_pages(cluster):
    source, asker = engines(cluster)
    tokens, other = prompt(64), prompt(64)
    ticket, _, theirs = source.hand_off(asker, tokens)
    blocks = source.compute(other, blocks=source.blocks_for(other))
    source.rank.share(blocks[:2], other[:32], request_id="growing")
    asker.sees(other, tokens=32)

    def retry():
        asker.clear()
        outcome = asker.rank.load("retry", ticket, theirs, tokens).result(30)
        assert outcome.reason == "lease_gone"
        return outcome.valid_tokens

    source.serve(tokens)
    asker.sees(tokens)
    assert retry() == 64
    assert asker.rank.rename("new") and retry() == 0
    assert source.rank.rename("new") and retry() == 0
    source.rank.share(blocks[2:], other[32:], request_id="growing", first_token=32)
    source.serve(tokens)
    asker.sees(tokens)
    assert retry() == 64 and asker.lookup(other) == 0
    # Nothing comes back with the old name either.
    assert source.rank.rename("test-model") and asker.rank.rename("test-model")
    assert retry() == 0 and asker.lookup(other) == 0


def test_a_rename_ends_leases_loads_and_fetches_and_keeps_holds(cluster):
    source, asker = engines(cluster, lease_ttl="120s")
    producer, consumer, tokens = source.rank, asker.rank, prompt(64)
    lease = Handoff(producer, consumer, 40).offered()
    assert producer.rename("new")
    assert producer.poll_released() == [kvferry.Released(lease.request_id, "released")]
    assert consumer.rename("new")
    assert lease.load().result(30).reason == "lease_gone" and lease.canary_lives()

    source.serve(tokens, blocks=range(4))
    proxy = cluster.proxy(source.sidecar)
    through_proxy = kvferry.new_source(source.name, [proxy.address])
    asker.sees(tokens, through_proxy)
    proxy.allow(data=0)
    fetch = consumer.fetch("fetch", range(4), tokens, through_proxy)
    load = consumer.load("load", kvferry.new_ticket(source.name, [proxy.address], 16), [9], tokens)
    consumer.hold("hold", kvferry.new_ticket(source.name, [producer.address], 16))
    wait_for(lambda: len(asker.sidecar.status()["loads"]) == 2, "both to run")
    assert consumer.rename("newer")
    assert (load.result(0).status, fetch.result(0).status) == ("cancelled", "cancelled")
    wait_for(lambda: asker.sidecar.status()["holds"] == 1, "the hold")


@every_route
def test_the_first_load_after_both_are_renamed_succeeds(cluster, route):
    ranks = pair(cluster, route)
    for version in range(3):
        hand_off(*ranks)
        assert all(rank.rename(f"v{version}", PLAIN) for rank in ranks)


def test_partners_outlive_a_rename_and_a_sleep(cluster):
    both = source, asker = engines(cluster)
    source.hand_off(asker, prompt(32))

    def check():
        for one, other in (both, both[::-1]):
            one.serve(tokens := prompt(32))
            other.sees(tokens)

    assert source.rank.rename("new") and asker.rank.rename("new")
    check()
    for one, other in (both, both[::-1]):
        one.rank.sleep()
        assert other.lookup(prompt(32)) == 0
        assert one.rank.wake()
        check()


def test_the_same_identity_changes_nothing(cluster):
    ranks = producer, _ = pair(cluster)
    handoff = Handoff(*ranks, 40).offered()
    assert producer.rename("old", dict(PLAIN))
    handoff.check_loaded(handoff.load())


def test_a_sleeping_rank_stays_asleep_and_a_closed_one_closed(cluster):
    ranks = producer, consumer = pair(cluster)
    producer.sleep()
    assert not producer.rename("new")
    assert consumer.rename("new") and not producer.sidecar.status()["ranks"]
    assert producer.wake()
    hand_off(*ranks)
    producer.close()
    with pytest.raises(kvferry.Error, match="closed"):
        producer.rename("newer")


def test_a_rename_with_no_sidecar_holds_for_the_next(cluster):
    ranks = producer, consumer = pair(cluster)
    producer.sidecar.kill()
    assert not producer.rename("new", timeout=0.05)
    producer.sidecar.start()
    wait_for(lambda: producer.attached, "the rank to attach")
    assert consumer.rename("new")
    hand_off(*ranks)
