"""Engines with reuse in both roles, which may or may not have the same weights and settings."""

import itertools

import kvferry
from harness import wait_for
from rig.reusing import BLOCK, Reusing, check_same, new_prompt, whole

LENGTH = 200
_salts = map(str, itertools.count())


class Rivals(Reusing):
    def rival(self, name, model, **flags):
        flags = {"skip_tokenizer_init": True, "max_model_len": 1024} | flags
        flags |= {"worker_extension_cls": "rig.extension.Extension"}
        return self.engine(name, model, "kv_both", "recompute", **flags)

    def hands_off(self, prefill, decode, prompt=None, **fields):
        """Gives the load's reason and decode's log of it, once its answer is known to be right."""
        prompt, start = prompt or new_prompt(LENGTH), len(decode.log())
        ticket = prefill.prefill(prompt, **fields)
        assert ticket
        answer = decode.complete(prompt, ticket, **fields)
        outcomes = decode.sidecar.status()["recent"]
        ends = [o["reason"] or o["status"] for o in outcomes if answer["id"] in o["request_id"]]
        check_own(decode, prompt, answer, **fields)
        # The first rank to fail gives the ticket up, and another may then find it gone.
        return min(ends, key="lease_gone".__eq__), decode.log()[start:]

    def fetches(self, source, asker, prompt=None, **fields):
        """Whether the asker takes a prompt that the source shares. Its answer must be right."""
        prompt = prompt or new_prompt(LENGTH)
        source.complete(prompt, **fields)
        wait_shared(source)
        before = asker.sidecar.status()["recent"]
        answer = asker.complete(prompt, {"kvferry_sources": [named(source)]}, **fields)
        after = asker.sidecar.status()["recent"]
        check_own(asker, prompt, answer, **fields)
        return after != before and after[0]["status"] == "fetched" and after[0]["bytes"] > 0

    def check_match(self, one, other, **fields):
        for prefill, decode in ((one, other), (other, one)):
            assert self.hands_off(prefill, decode, **fields)[0] == "loaded"
            assert self.fetches(prefill, decode, **fields)

    def check_refused(self, one, other, *named, reason="incompatible", **fields):
        for prefill, decode in ((one, other), (other, one)):
            why, log = self.hands_off(prefill, decode, **fields)
            assert why == reason and all(word in log for word in named), log
            assert not self.fetches(prefill, decode, **fields)


def named(engine):
    ranks = engine.sidecar.status()["ranks"]
    return kvferry.new_source(engine.name, [engine.proxy.address] * len(ranks))


def wait_shared(engine):
    """Until it shares a new prompt, and so all that it has finished before."""
    prompt = new_prompt(BLOCK + 1)
    engine.complete(prompt)
    with kvferry.Finder(engine.sidecar.socket, engine.name) as finder:
        found = lambda: finder.lookup(prompt, [named(engine)]).result().tokens  # noqa: E731
        wait_for(lambda: found() == whole(len(prompt)), f"{engine.name} to share")


def check_own(engine, prompt, answer, **fields):
    """Under a new salt the engine finds nothing, in its own cache or in another's."""
    check_same(answer, engine.complete(prompt, **fields | {"cache_salt": next(_salts)}))


def reload(engine, folder):
    call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    engine.http.post("/collective_rpc", json=call).raise_for_status()


def update_in_place(engine, folder, mode="wait"):
    """As the manual says. vLLM's cache is left as it is."""
    engine.http.post(f"/pause?mode={mode}&clear_cache=false").raise_for_status()
    reload(engine, folder)
    engine.http.post("/resume").raise_for_status()
