"""A source that overwrites what it shares yields no wrong token, and no byte of another prompt.

TEST_KVFERRY_FETCHES=10000 is the long form.
"""

import os

import pytest

from harness.churn import BLOCKS, churning, race, race_cache, race_ends
from harness.fleet import room_for
from harness.hybrid import Hybrid
from harness.reuse import engines
from harness.routes import ROUTES

FETCHES = int(os.environ.get("TEST_KVFERRY_FETCHES", 500))


@pytest.mark.parametrize("route", ["local", *ROUTES])
def test_a_source_that_evicts_and_overwrites_as_fast_as_it_can(cluster, route):
    idle, asker = engines(cluster, route)
    with churning(idle.sidecar) as source:
        race(asker, source, FETCHES)
    cluster.wait_idle()


@pytest.mark.parametrize("route", ["local", *ROUTES])
def test_a_cache_that_keeps_from_such_a_source_and_evicts_as_fast(cluster, route):
    idle, asker = engines(cluster, route, cache_size=room_for(BLOCKS + 4))
    with churning(idle.sidecar, how="churn_cache") as source:
        race_cache(asker, idle.sidecar, source, FETCHES)
    cluster.wait_idle()
    print(idle.sidecar.cache())


@pytest.mark.parametrize("cache_size", ["0", "4MiB"])
@pytest.mark.parametrize("route", ["local", *ROUTES])
def test_a_source_that_overwrites_its_windows_and_states(cluster, route, cache_size):
    idle, other = engines(cluster, route, cache_size=cache_size)
    with churning(idle.sidecar, how="churn_ends") as source:
        race_ends(Hybrid(cluster, other.sidecar), source, FETCHES)
    cluster.wait_idle()
