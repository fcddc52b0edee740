"""The cache's guide: two plain replicas under `kvferry run`, of which one is then stopped."""

import signal

import psutil
from rig import tiny
from rig.reusing import check_same, new_prompt
from stage.manual import Shell
from test_readme import FLAGS, Started

from harness import wait_for


def test_a_cold_replica_reuses_what_a_stopped_one_has_handed_on(stack, folder):
    model = tiny.save("dense", folder / "model")
    both = Shell(stack, folder, f"{model} {FLAGS} --block-size 32", "").start(
        "cache-replicas", 8101
    )
    both.wait_ready()
    first, second = Started(8101, both.log), Started(8102, both.log)
    prompt = new_prompt(300)
    answer = first.complete(prompt)

    runs = psutil.Process(both.process.pid).children()
    (stopped,) = (run for run in runs if "127.0.0.1:7401" in run.cmdline())
    stopped.send_signal(signal.SIGTERM)
    stopped.wait(120)
    check_same(second.complete(prompt), answer)
    wait_for(lambda: second.transferred() == 288, "the count of fetched tokens")
