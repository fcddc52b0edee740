"""The engine of test_fork.py, which forks while a load is half done. Run it as SOCKET SCENARIO.

It is a process of its own because other tests use grpcio, whose threads can deadlock a fork.
"""

import multiprocessing
import sys
from types import SimpleNamespace

import kvferry
from harness import Cluster, Handoff


def in_a_child(action):
    """What ``action`` returns in a forked child, or the error that it raises."""

    def run():
        try:
            theirs.send(action())
        except Exception as error:
            theirs.send(error)

    forking = multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe()
    child = forking.Process(target=run)
    child.start()
    try:
        assert ours.poll(10), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


def every_call(one, future, _):
    producer, consumer = one.producer, one.consumer
    calls = {
        "load": lambda: one.load(request_id="child").result(),
        "offer": lambda: producer.offer("child", one.ticket, one.source, one.token_ids),
        "extend": lambda: producer.extend(one.request_id, one.source, 100),
        "poll_released": producer.poll_released,
        "hold": lambda: consumer.hold("child", one.ticket),
        "cancel": lambda: consumer.cancel(one.request_id),
        "release": lambda: producer.release(one.ticket),
        "publish_events": lambda: producer.publish_events(b""),
        "share": lambda: producer.share(one.source, one.token_ids),
        "evict": lambda: producer.evict(one.source),
        "lookup": lambda: consumer.lookup(one.token_ids),
        "fetch": lambda: consumer.fetch("child", one.target, one.token_ids),
        "result": future.result,
        "exception": future.exception,
    }
    for name, call in calls.items():
        error = in_a_child(call)
        assert isinstance(error, kvferry.Error) and "forked child" in str(error), (name, error)


def every_call_under_the_lock(one, *rest):
    # No public call keeps the lock for long enough to fork under it at will.
    with one.producer._lock, one.consumer._lock:
        every_call(one, *rest)


def close(one, *_):
    def leave():
        with one.producer, one.consumer:
            return one.producer.attached, one.consumer.attached

    assert in_a_child(leave) == (False, False)


def read(_, __, attach):
    done = Handoff(*attach(), 100).offer()
    future = done.load()
    assert future.result(30).status == "loaded"
    assert in_a_child(lambda: done.check() or future.result().status) == "loaded"


def attach_anew(_, __, attach):
    def load():
        own = Handoff(*attach(), 100).offer()
        status = own.load().result(30).status
        own.check()
        return status

    assert in_a_child(load) == "loaded"


def main(socket, scenario):
    with Cluster() as cluster:

        def attach():
            sidecar = SimpleNamespace(socket=socket)
            return [cluster.attach(sidecar, role) for role in ("kv_producer", "kv_consumer")]

        one = Handoff(*attach(), 100).offer(ready_tokens=48)
        future = one.load()
        globals()[scenario](one, future, attach)
        assert one.producer.attached and one.consumer.attached
        one.producer.extend(one.request_id, one.source, 100)
        assert future.result(30).status == one.released() == "loaded"
        one.check()
    assert "grpc" not in sys.modules


if __name__ == "__main__":
    main(*sys.argv[1:])
