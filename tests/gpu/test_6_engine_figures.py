"""What transfers cost an engine. A case fails only if its loads do: a missed goal is reported."""

import statistics
import time

import numpy as np
import pytest

from gpu.figures import ROUTES, verdict

pytestmark = pytest.mark.figures
TRANSFER_RATE = 5e9
#: Ten of these lie beyond the 99th percentile.
STEPS = 1000
STEP_GOAL, MATMUL_GOAL = 1.05, 1.02


def around_transfers(bulk, engine, *work):
    """Has the engine do some work before, beside and after loads that aim at `TRANSFER_RATE`.

    Returns the two quiet results, the other one, and the rate that the loads reached.
    """
    method, *arguments = work
    before = getattr(engine, method)(*arguments)
    bulk.consumer.fill(0)
    engine.begin(*work)
    start, moved = time.monotonic(), 0
    while not (moved and engine.has_answered()):
        bulk.load(wait=False)
        moved += bulk.bytes
        time.sleep(max(0, start + moved / TRANSFER_RATE - time.monotonic()))
    rate, beside = moved / (time.monotonic() - start), engine.end()
    assert bulk.has_arrived()
    return (before, getattr(engine, method)(*arguments)), beside, rate


def judged(rig, ratio, goal, rate):
    """A goal that is missed at a lower rate is missed, but one that is met there proves nothing."""
    is_open = ratio <= goal and rate < 0.95 * TRANSFER_RATE and not rig.is_rehearsal
    word = "untested, since the loads were slower" if is_open else verdict(rig, ratio <= goal)
    return f"the goal of {goal} at 5 GB/s is {word}"


@pytest.mark.parametrize(
    ("transport", "copier", "kib", "source"),
    [
        *((transport, "auto", 8, None) for transport in ("tcp", "nixl", "local")),
        *((*route, 32, None) for route in ROUTES),
        pytest.param("nixl", "auto", 8, "cuda:1", marks=pytest.mark.needs("two GPUs")),
    ],
)
def test_the_slowdown_of_decode_and_of_matmuls(rig, note, transport, copier, kib, source):
    """Unless the source has a GPU of its own, the engine's GPU bears both ends' copies."""
    ends = rig.ends(transport, gpu_copy=copier)
    bulk = rig.bulk(ends, kib << 10, 256 << 20, devices=(source, None))
    outcome, _ = bulk.load()
    route = f"{transport} over {outcome.fabric}, --gpu-copy {copier}, {kib} KiB pages"
    route += " from another GPU" if source else ""
    engine = rig.engines["compute"]
    steps, seconds = (100, 0.05) if rig.is_rehearsal else (STEPS, 1)

    # The first steps make the graph, and let the GPU's clock settle under load.
    engine.step_seconds(rig.gpu, steps // 10)
    quiet, beside, rate = around_transfers(bulk, engine, "step_seconds", rig.gpu, steps)
    before, after, busy = (np.percentile(times, 99) * 1e3 for times in (*quiet, beside))
    ratio = busy / statistics.mean((before, after))
    note(
        f"{route}, at {rate / 1e9:.1f} GB/s: the p99 of {steps} decode steps is {ratio:.3f} times "
        f"as long ({busy:.2f} ms, against {before:.2f} before and {after:.2f} after), and their "
        f"mean {np.mean(beside) / np.mean(quiet):.3f} times; {judged(rig, ratio, STEP_GOAL, rate)}"
    )

    engine.matmul_rate(rig.gpu, seconds)
    quiet, beside, rate = around_transfers(bulk, engine, "matmul_rate", rig.gpu, seconds)
    ratio = statistics.mean(quiet) / beside
    note(
        f"{route}, at {rate / 1e9:.1f} GB/s: matmuls take {ratio:.3f} times as long (one quiet run "
        f"took {quiet[0] / quiet[1]:.3f} times the other); {judged(rig, ratio, MATMUL_GOAL, rate)}"
    )
