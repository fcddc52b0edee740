"""Reuse from a source whose round trip is longer than a resting source is waited for."""

import contextlib
import time

from benchmarks.compare.delay import Delay

from harness import free_port, wait_for
from harness.reuse import Engine, prompt

#: An eighth of the lookup timeout, which a source gets after three tries in vain, is 25 ms.
ROUND_TRIP, LOOKUP_TIMEOUT = 0.030, "200ms"


def test_a_far_source_that_was_frozen_under_lookups_hits_again_soon_after_the_thaw(cluster):
    listen = f"127.0.0.1:{free_port()}"
    with contextlib.closing(Delay(listen, ROUND_TRIP)) as link:
        far = cluster.sidecar(transport="tcp", listen=listen, advertise=link.address)
        near = cluster.sidecar(transport="tcp", lookup_timeout=LOOKUP_TIMEOUT)
        source, asker, token_ids = Engine(cluster, far), Engine(cluster, near), prompt(64)
        source.serve(token_ids)
        asker.sees(token_ids, [source.source])

        def found():
            return asker.lookup(token_ids, [source.source])

        far.freeze()
        thaw = time.monotonic() + 3
        wait_for(lambda: not found() and time.monotonic() > thaw, "3 s of lookups in vain")
        far.thaw()
        assert wait_for(found, "a hit", timeout=5) == 64
