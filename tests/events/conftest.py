from contextlib import ExitStack, closing

import pytest

import kvferry
from harness import SMALL, free_port
from harness.events import CLEARED, Publisher, Router, relay_status


class Rig:
    """One sidecar, and the endpoints of one engine's relay."""

    def __init__(self, cluster, stack):
        self.cluster, self._stack = cluster, stack
        self.sidecar = cluster.sidecar(transport="tcp", staging_size="4MiB")
        self.endpoints = {
            "source": f"ipc://{cluster.folder}/source",
            "source_replay": None,
            "publish": f"tcp://127.0.0.1:{free_port()}",
            "replay": f"ipc://{cluster.folder}/replay",
        }

    def attach(self, layout=SMALL, engine_id="decode", **changes):
        events = kvferry.Events(**self.endpoints | changes)
        options = {"engine_id": engine_id, "events": events}
        return self.cluster.attach(self.sidecar, "kv_consumer", layout, 4, **options)

    def publisher(self, replays=False, **options):
        if replays:
            self.endpoints["source_replay"] = f"ipc://{self.cluster.folder}/source-replay"
        endpoints = self.endpoints["source"], self.endpoints["source_replay"]
        return self._stack.enter_context(closing(Publisher(*endpoints, **options)))

    def router(self, **options):
        return self._stack.enter_context(closing(Router(self.endpoints["publish"], **options)))

    def start(self, layout=SMALL, **options):
        """A publisher that the relay follows, and a router that has had its empty snapshot."""
        publisher = self.publisher(**options)
        self.rank = self.attach(layout)
        publisher.wait_subscribed()
        self.status(source_connected=True)
        router = self.router()
        assert router.events() == [CLEARED]
        return publisher, router

    def status(self, **wanted):
        return relay_status(self.sidecar, **wanted)


@pytest.fixture
def rig(cluster):
    with ExitStack() as stack:
        yield Rig(cluster, stack)
