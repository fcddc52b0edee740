"""The node's cache under real engines that are killed and rolled."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from rig.engine import completion
from rig.keeping import Keeping
from rig.prompts import tokens_of
from rig.reusing import BLOCK, new_prompt

from harness import wait_for
from harness.fleet import wait_met
from harness.operate import kvferry


@pytest.fixture
def fleet(stage):
    fleet = stage(Keeping)
    yield fleet
    fleet.wait_idle()


def test_a_turn_computes_only_what_is_new_after_both_engines_were_killed(fleet):
    history = fleet.turn(fleet.turn([], new=200))
    for engine in fleet.pair:
        engine.kill()
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda engine: engine.restart(), fleet.pair))
    fleet.turn(history)


def test_a_turn_computes_only_what_is_new_after_every_engine_and_sidecar_was_replaced(fleet):
    histories = [fleet.turn([], new=200) for _ in range(2)]
    for engine in fleet.pair:
        assert kvferry("drain", "--wait", "--socket", engine.sidecar.socket).returncode == 0
        engine.kill()
        engine.sidecar.terminate()
        engine.sidecar.start()
        engine.restart()
    wait_met([engine.sidecar for engine in fleet.pair])
    for history in histories:
        fleet.turn(history)


def test_a_stream_that_decodes_death_cuts_goes_on_with_two_blocks_at_most(fleet):
    prompt, output = new_prompt(200), []
    body = completion(prompt, fleet.prefill.prefill(prompt), max_tokens=800, stream=True)
    with fleet.decode.http.stream("POST", "/v1/completions", json=body) as response:
        for line in filter(None, response.iter_lines()):
            output += tokens_of(json.loads(line.removeprefix("data: ")))
            if len(output) > 5 * BLOCK:
                fleet.decode.kill()
                break
    assert len(output) < 800
    wait_for(lambda: not fleet.decode.sidecar.status()["ranks"], "decode to detach")
    fleet.decode.restart()

    def send(prompt):
        return fleet.decode.complete(prompt, fleet.prefill.prefill(prompt), max_tokens=20)

    assert fleet.computes(fleet.prefill, prompt + output, send)[1] <= 2 * BLOCK
    assert fleet.decode.computed() <= 1
