"""Checks that test_0_assumptions.py makes once, and later files make on the other routes."""

import signal
import time
from dataclasses import replace

import pytest

from gpu.exact import ALIGNMENTS, LONG, SHORT, move_exactly
from harness import CANARY, wait_for

# How long a late write is given to land.
GRACE = 0.3


def move_short_and_long(rig, transport, **options):
    """Returns the last outcome."""
    # Small slots make these prompts take many chunks.
    ends = rig.ends(transport, staging_size="16MiB")
    for layout in (SHORT, LONG):
        outcome = move_exactly(*rig.ranks_on(ends, layout, 256, **options), 3777)
        assert outcome.transport == transport
    rig.wait_idle()
    return outcome


def convert_at_any_alignment(rig, transport):
    ends = rig.ends(transport)
    for cell_bytes, misalign in ALIGNMENTS:
        layout = replace(SHORT, cell_bytes=cell_bytes)
        other = replace(layout, order="LBNHC", block_tokens=24)
        producer = rig.rank(ends[0], "kv_producer", layout)
        move_exactly(producer, rig.rank(ends[1], "kv_consumer", other, misalign=misalign), 500)


def expandable_segments(rig, exportable):
    """Meanwhile, torch gives the consumer VMM memory."""
    env = {
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": str(int(exportable)),
    }
    return rig.engine_with("kv_consumer", env)


def lose_sidecar(rig, transport, fault, at, reason):
    """Kills or freezes the producer's sidecar (0) or the consumer's (1) as the first page lands."""
    number = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[fault]

    def lose():
        ends = rig.ends(transport, **{"stall_timeout": "2s"} if fault == "freeze" else {})
        bulk, lost = rig.bulk(ends, 4 << 10), ends[at]
        outcome, was_copying = bulk.interrupt((lost.pid, number))
        assert (outcome.status, outcome.reason) == ("failed", reason), outcome
        if fault == "freeze":
            lost.thaw()
        else:
            assert lost.process.wait(30) == -signal.SIGKILL
        rig.wait_idle()
        # No process is left that could say when a dead one's copies have ended.
        time.sleep(GRACE)
        assert bulk.consumer.is_all(CANARY)
        for end in ends:
            end.kill()
        rig.engines.reset()
        return was_copying

    wait_for(lose, f"a {fault} to come while pages were being copied", 60)


def lose_engine(rig, note, memory, when):
    """Kills the consumer while it is "idle", or "mid-load" as its first page lands."""
    ends = rig.ends("local")
    bulk = rig.bulk(ends, 32 << 10, 2 << 30, memory=memory)
    bulk.load()
    assert [end.cause for end in wait_for(bulk.producer.poll_released)] == ["loaded"]
    before, engine = rig.free_bytes(), rig.engines.pop("kv_consumer")
    try:
        if when == "mid-load":
            with pytest.raises(EOFError):
                bulk.interrupt((engine.process.pid, signal.SIGKILL))
            assert engine.process.wait(30) == -signal.SIGKILL
            assert [end.cause for end in wait_for(bulk.producer.poll_released)] == ["released"]
    finally:
        engine.kill()
        engine.print_log()
    start = time.monotonic()
    wait_for(lambda: len(ends[0].status()["ranks"]) == 1, "the rank to be detached", 10)
    # Other programs take and free the host's memory all the time.
    if rig.gpu != "host":
        wait_for(lambda: rig.free_bytes() >= before + bulk.bytes, "the pool to be freed", 10)
    note(f"an engine killed {when} gave its {memory} pool back in {time.monotonic() - start:.2f} s")
    move_exactly(*rig.ranks_on(ends, SHORT, process="kv_producer"), 500)
