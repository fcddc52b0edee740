"""What the files of figures share."""

import statistics

#: Each transport, with the values of --gpu-copy that change how it copies.
ROUTES = [
    ("local", "auto"),
    ("local", "dma"),
    ("nixl", "auto"),
    ("nixl", "kernel"),
    ("tcp", "auto"),
]


def verdict(rig, is_met):
    if rig.is_rehearsal:
        return "not for a rehearsal"
    return "met" if is_met else "MISSED"


def median_seconds(bulk, load=None, count=5):
    """Of some loads, after one, and their bytes are checked. ``load`` returns its seconds."""
    load = load or (lambda: bulk.load()[1])
    load()
    bulk.consumer.fill(0)
    seconds = statistics.median(load() for _ in range(count))
    assert bulk.has_arrived()
    return seconds
