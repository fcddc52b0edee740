"""The same requests and controls, through vllm-router, to stock engines and to ours.

Each scenario returns what a client or an operator saw. Ours must give what stock gave,
with no timeout waited out, and leave no block pinned.
"""

from contextlib import ExitStack
from functools import partial

import pytest
from rig.deployment import CHUNK, Deployment, save_models, text

from harness import wait_for

GREEDY = {"model": "model", "temperature": 0}
SHORT = GREEDY | {"max_tokens": 8}


def chat(seed):
    return [{"role": "user", "content": text(seed)}]


def tokens(seed):
    return [1000 + seed + 7 * n for n in range(150)]


#: By name, a path and what makes a body from a seed. Each hands its prompt off.
HANDOFFS = {
    "completion": ("/v1/completions", lambda n: SHORT | {"prompt": text(n)}),
    "token ids": ("/v1/completions", lambda n: SHORT | {"prompt": tokens(n)}),
    "samples": (
        "/v1/completions",
        lambda n: SHORT | {"prompt": text(n), "n": 2, "temperature": 1, "top_k": 1},
    ),
    "chat": ("/v1/chat/completions", lambda n: SHORT | {"messages": chat(n)}),
    "responses": ("/v1/responses", lambda n: GREEDY | {"input": text(n), "max_output_tokens": 8}),
    "messages": ("/v1/messages", lambda n: SHORT | {"messages": chat(n)}),
    "generate": (
        "/inference/v1/generate",
        lambda n: {
            "model": "model",
            "token_ids": tokens(n),
            "sampling_params": {"max_tokens": 8, "temperature": 0},
        },
    ),
    "invocations": ("/invocations", lambda n: SHORT | {"messages": chat(n)}),
}
#: These need no handoff, get one for only a part, or are refused.
OTHERS = {
    "one token": ("/v1/completions", lambda n: SHORT | {"prompt": [1000 + n]}),
    "echo": ("/v1/completions", lambda n: SHORT | {"prompt": text(n), "echo": True, "logprobs": 0}),
    "batch": (
        "/v1/chat/completions/batch",
        lambda n: SHORT | {"messages": [chat(n), chat(-n - 1000)]},
    ),
    "tokenize": ("/tokenize", lambda n: {"model": "model", "prompt": text(n)}),
    "embeddings": ("/v1/embeddings", lambda n: {"model": "model", "input": text(n)}),
    "rerank": ("/v1/rerank", lambda n: {"model": "model", "query": "a", "documents": [text(n)]}),
    "no such route": ("/v1/nothing", lambda n: SHORT | {"prompt": text(n)}),
    "no such model": ("/v1/completions", lambda n: SHORT | {"prompt": text(n), "model": "absent"}),
    "too long for prefill": ("/v1/completions", lambda n: SHORT | {"prompt": tokens(n) * 8}),
    "too long for decode": (
        "/v1/completions",
        lambda n: GREEDY | {"prompt": text(n), "max_tokens": 4000},
    ),
}


def route(path, body, hands_off, side):
    before = side.decode.transferred()
    answer = side.post(path, body)
    if hands_off and answer[0] == 200:
        wait_for(lambda: side.decode.transferred() >= before + 100, "the prompt to be transferred")
    return answer


def several_prompts(side):
    """Stock loads the first prompt's pages for all, so decode alone says what is right."""
    prompts = [text("one"), text("other")]
    body = SHORT | {"prompt": prompts, "ignore_eos": True}
    if side.is_stock:
        return 200, [
            one["text"]
            for one in side.decode.http.post("/v1/completions", json=body).json()["choices"]
        ]
    return side.complete(prompts)


def hanging_up(side):
    with side.slowed(side.prefill, 0.3):
        gone = side.complete(text("gone", 8 * CHUNK), timeout=0.5)
    return gone, side.complete(text("after"))


def queue_up(side, prompts):
    """Gives the prompts' answers to come, once three of them are waiting at prefill."""
    answers = []

    def are_queued():
        # On a busy machine they may arrive too far apart to queue, and are then sent again.
        if answers and all(answer.done() for answer in answers):
            assert all(answer.result()[0] == 200 for answer in answers)
            side.wait_unpinned()
            side.both("/reset_prefix_cache")
            answers.clear()
        if not answers:
            answers.extend(map(side.send, prompts))
        return side.prefill.metric("num_requests_waiting") >= 3

    wait_for(are_queued, "prompts to queue at prefill", timeout=120)
    return answers


def pausing_prefill(mode, side):
    with side.slowed(side.prefill, 0.4):
        answers = queue_up(side, [text(f"{mode}{n}", 3 * CHUNK) for n in range(5)])
        controls = [
            side.control(side.prefill, path)
            for path in (f"/pause?mode={mode}&clear_cache=false", "/resume")
        ]
    return controls, [answer.result() for answer in answers]


def pausing_decode(mode, side):
    with side.slowed(side.decode, 0.05):
        answer = side.send(text(f"decode {mode}"), max_tokens=40, stream=True)
        wait_for(lambda: side.decode.metric("num_requests_running"))
        controls = [side.control(side.decode, path) for path in (f"/pause?mode={mode}", "/resume")]
    status, said = answer.result()
    # How far an aborted answer got is a matter of timing.
    return controls, status, mode == "abort" or said, side.complete(text(f"resumed {mode}"))


def sleeping(side):
    return side.both("/sleep?level=1"), side.both("/wake_up"), side.complete(text("awake"))


def resetting(side):
    seen = [side.complete(text("reset"))]
    side.wait_unpinned()
    return [*seen, side.both("/reset_prefix_cache"), side.complete(text("reset"))]


def adapting(side):
    adapter = {"lora_name": "adapted", "lora_path": str(side.models / "adapter")}
    seen = []
    # For a while only one engine has it: first decode, and at the end prefill.
    for verb in ("load", "unload"):
        for engine in (side.decode, side.prefill):
            seen.append(side.control(engine, f"/v1/{verb}_lora_adapter", **adapter))
            seen.append(side.complete(text(f"adapted {len(seen)}"), model="adapted"))
    return seen


def updating_weights(side):
    seen = []
    for name in ("second", "first"):
        seen += side.both("/pause?mode=wait")
        path = {"weights_path": str(side.models / name)}
        seen += side.both("/collective_rpc", method="reload_weights", kwargs=path)
        seen += [*side.both("/resume"), side.complete(text("updated"))]
    return seen


def stopping(side):
    """Decode has a stream open, and prefill is early in a prompt that takes it several seconds."""
    side.prefill.call_workers("dawdle", "0.5")
    side.decode.call_workers("dawdle", "0.05")
    stream = side.send(text("stream", 20), max_tokens=150, stream=True)
    wait_for(lambda: side.decode.metric("num_requests_running"))
    before = side.decode.transferred()
    long = side.send(text("long", 8 * CHUNK))
    wait_for(lambda: side.prefill.metric("num_requests_running"))
    side.prefill.process.terminate()
    seen = [long.result(), side.decode.transferred() - before]
    assert not stream.done()
    side.decode.process.terminate()
    seen.append(stream.result())
    for engine in side.engines:
        # The stock connector may wait for leases of earlier scenarios.
        assert side.is_stock or engine.process.wait(60) is not None
    return seen


SCENARIOS = {
    f"{name}{', streamed' * stream}": partial(
        route, path, body(2 * n + stream) | ({"stream": True} if stream else {}), name in HANDOFFS
    )
    for n, (name, (path, body)) in enumerate((HANDOFFS | OTHERS).items())
    for stream in (False, True)
}
# The stock connector pins blocks for minutes after some of those, which would hold these up.
SCENARIOS = (
    {
        f"pausing prefill, {mode}": partial(pausing_prefill, mode)
        for mode in ("keep", "wait", "abort")
    }
    | {
        f"pausing decode, {mode}": partial(pausing_decode, mode)
        for mode in ("keep", "wait", "abort")
    }
    | {one.__name__: one for one in (sleeping, resetting, updating_weights, adapting)}
    | SCENARIOS
    | {one.__name__: one for one in (several_prompts, hanging_up, stopping)}
)


class Sides:
    """The stock engines spin while idle, so they are seen through and stopped before ours start."""

    def __init__(self, stack, folder):
        models = save_models(folder)
        for name in ("stock", "ours"):
            (folder / name).mkdir()
        with ExitStack() as theirs:
            stock = Deployment(theirs, folder / "stock", models, is_stock=True)
            self.expected = {name: scenario(stock) for name, scenario in SCENARIOS.items()}
        (folder / "expected").write_text(repr(self.expected))
        self.ours = Deployment(stack, folder / "ours", models, is_stock=False)


@pytest.mark.parametrize("name", SCENARIOS)
def test_ours_does_what_the_stock_connector_does(stage, name):
    sides = stage(Sides)
    assert SCENARIOS[name](sides.ours) == sides.expected[name]
    sides.ours.wait_unpinned()


def test_the_stock_connector_has_served_what_it_is_compared_on(stage):
    expected = stage(Sides).expected
    served = [expected[name] for name in SCENARIOS if name.partition(",")[0] in HANDOFFS]
    assert all(status == 200 and all(said) for status, said in served), served
    assert "no return" not in repr(expected) and repr(expected).count("Timeout") == 1
