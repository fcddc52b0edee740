"""However a load or a fetch ends, no cached token that it may have overwritten is called valid."""

import numpy as np
import pytest

import kvferry
from harness import wait_for
from harness.reuse import PATIENT

TOKENS, BLOCKS, CELL = 64, range(4), 1024
#: What comes before the first byte of a range on a data connection.
HEADER = 24
WINDOW = {"kind": "window", "window_tokens": 60}
#: Each pool's groups, and how many of 31 cached tokens a load never writes.
POOLS = {
    "plain": ([{}], 31),
    "compressed": ([{"tokens_per_cell": 4}, {"tokens_per_cell": 2}], 28),
    "opaque": ([{"packing": "tiles"}], 16),
    "window": ([WINDOW], 31),
    "opaque window": ([WINDOW | {"packing": "tiles"}], 0),
    "state": ([{}, {"kind": "state"}], 0),
}
CALLS = [
    *(("load", pool) for pool in POOLS),
    *((call, pool) for call in ("fetch", "spent ticket") for pool in ("plain", "opaque")),
]


def layout(groups):
    def group(index, fields):
        page = 16 // fields.get("tokens_per_cell", 1) * CELL
        layer = kvferry.Layer(index, [kvferry.Part(index, 0, CELL, page, page, CELL)])
        shape = {"num_blocks": len(BLOCKS), "block_tokens": 16, "heads": 1, "format": "bytes"}
        return kvferry.Group(**shape, layers=[layer], **fields)

    return kvferry.PoolLayout(layers=len(groups), groups=[group(*one) for one in enumerate(groups)])


class Pair:
    """A consumer that loads one prompt through a proxy, again and again."""

    def __init__(self, cluster, call, groups):
        far, near = (cluster.sidecar(transport="tcp", **PATIENT) for _ in range(2))
        options = {"layout": layout(groups), "reuse": call != "load"}
        self.producer = cluster.attach(far, "kv_producer", **options)
        self.consumer = cluster.attach(near, "kv_consumer", on_load_failure="recompute", **options)
        self.call, self.groups, self.proxy = call, groups, cluster.proxy(far)
        self.blocks = [BLOCKS] * len(groups)
        for index in range(len(groups)):
            layer = self.producer.layer(index)
            layer[:] = np.random.default_rng(index).integers(1, 256, layer.shape)
        if call != "load":
            self.producer.share(self.blocks, range(TOKENS))
            lookup = lambda: self.consumer.lookup(range(TOKENS), [self.ticket()])  # noqa: E731
            wait_for(lambda: lookup().result(30), "the share")

    def ticket(self):
        return kvferry.new_ticket(self.producer.engine_id, [self.proxy.address], TOKENS)

    def start(self, cached):
        for ours, _ in self._cells(TOKENS):
            ours[:] = 0
        for ours, theirs in self._cells(cached):
            ours[:] = theirs
        ticket, tokens = self.ticket(), range(TOKENS)
        if self.call == "fetch":
            return self.consumer.fetch("r", self.blocks, tokens, [ticket], cached_tokens=cached)
        self.producer.offer(ticket["kvferry"]["id"], ticket, self.blocks, tokens)
        wait_for(lambda: self.producer.sidecar.status()["leases"], "the lease")
        if self.call == "spent ticket":
            self.producer.release(ticket)
            wait_for(lambda: not self.producer.sidecar.status()["leases"], "the lease to end")
        return self.consumer.load("r", ticket, self.blocks, tokens, cached_tokens=cached)

    def damage(self, cached):
        """Starts a load whose first byte is damaged, and whose retry cannot arrive."""
        before = self.proxy.passed["data"]
        assert self.start(cached).result(30).valid_tokens == TOKENS and self.holds(TOKENS)
        self.producer.sidecar.wait_idle()
        self.proxy.allow(data=self.proxy.passed["data"] - before)
        self.proxy.flip("data", HEADER)
        future = self.start(cached)
        wait_for(lambda: "did not match" in self.consumer.sidecar.log(), "the damage")
        return future

    def holds(self, tokens):
        return all(np.array_equal(*both) for both in self._cells(tokens))

    def _cells(self, tokens):
        """Each group's cells of the first tokens, at the consumer and at the producer."""
        for index, group in enumerate(self.groups):
            both = (rank.layer(index) for rank in (self.consumer, self.producer))
            if group.get("kind") == "state":
                yield [layer[-1][:tokens] for layer in both]
            else:
                cells = -(-tokens // group.get("tokens_per_cell", 1))
                yield [layer.reshape(-1, CELL)[:cells] for layer in both]


@pytest.mark.parametrize("end", ["cancel", "kill the producer's sidecar", "kill its own sidecar"])
@pytest.mark.parametrize(("call", "pool"), CALLS)
def test_a_load_that_ends_between_damage_and_its_retry(cluster, call, pool, end):
    groups, valid = POOLS[pool]
    pair = Pair(cluster, call, groups)
    future = pair.damage(31)
    if end == "cancel":
        pair.consumer.cancel("r")
    elif end == "kill its own sidecar":
        pair.consumer.sidecar.kill()
    else:
        pair.producer.sidecar.kill()
        pair.proxy.close()
        cluster.proxies.clear()
    outcome = future.result(30)
    assert pair.holds(outcome.valid_tokens) and outcome.valid_tokens == valid, outcome
    # The damage is in the first cell that is written.
    assert pair.holds(31) == (pool in ("plain", "window", "state"))


@pytest.mark.parametrize(("pool", "cached"), [("plain", 15), ("opaque", 32), ("opaque window", 32)])
def test_whole_cached_cells_stay_valid(cluster, pool, cached):
    pair = Pair(cluster, "load", POOLS[pool][0])
    future = pair.damage(cached)
    pair.consumer.cancel("r")
    assert future.result(30).valid_tokens == cached and pair.holds(cached)


@pytest.mark.parametrize("pool", ["opaque", "state"])
def test_a_load_that_writes_nothing_keeps_all_cached_tokens(cluster, pool):
    pair = Pair(cluster, "load", POOLS[pool][0])
    assert pair.start(31).result(30).status == "loaded"

    def load(ticket):
        future = pair.consumer.load("r", ticket, pair.blocks, range(TOKENS), cached_tokens=31)
        return future.result(30).reason, future.result().valid_tokens

    pair.producer.release(spent := pair.ticket())
    assert load(spent) == ("lease_gone", 31)
    assert load({}) == ("bad_ticket", 31)
    pair.consumer.sleep()
    assert load(pair.ticket()) == ("sidecar_lost", 31)
