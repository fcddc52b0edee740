"""Engines with reuse on a tiny model in float32, each behind a sidecar and a proxy of its own."""

import itertools
import random

import pytest

import kvferry
from harness import wait_for
from rig import tiny
from rig.engine import kvferry_config
from rig.fleet import EXTENDED, LONG_TTL, NO_WORKER_PROCESS, PATIENT, UNCOMPILED, Fleet
from rig.prompts import tokens_of

BLOCK = 32
_seeds = itertools.count()


class Reusing(Fleet):
    def engine(self, name, model, role, policy=None, extra=None, env=None, **flags):
        sidecar = self.cluster.sidecar(start=False, transport="tcp", stall_timeout="2s", **PATIENT)
        proxy = self.cluster.proxy(sidecar)
        sidecar.flags |= {"advertise": proxy.address, "lease_ttl": LONG_TTL}
        sidecar.start()
        config = kvferry_config(role, sidecar.socket, policy, reuse=True, **extra or {})
        config["engine_id"] = name
        flags |= {"dtype": "float32", "block_size": BLOCK, "kv_cache_memory_bytes": 16 << 20}
        parallel = flags.keys() & {"tensor_parallel_size", "pipeline_parallel_size"}
        env = EXTENDED | UNCOMPILED | ({} if parallel else NO_WORKER_PROCESS) | (env or {})
        engine = self.add(name, model, env, kv_transfer_config=config, **flags)
        engine.name, engine.sidecar, engine.proxy = name, sidecar, proxy
        return engine


def new_prompt(length):
    return random.Random(next(_seeds)).choices(range(3, tiny.VOCABULARY), k=length)


def whole(tokens):
    return tokens - tokens % BLOCK


def offered(asker, tokens, context=b""):
    """How many of the tokens the asker's partners share."""
    with kvferry.Finder(asker.sidecar.socket, asker.name) as finder:
        return finder.lookup(tokens, None, context).result().tokens


def wait_offered(asker, tokens, expected, context=b""):
    """An engine shares a reply's last block in the step after its reply."""
    wait_for(lambda: offered(asker, tokens, context) == expected, f"{expected} tokens on offer")


def check_same(ours, theirs):
    """The batches' shapes differ, and so sums round differently."""
    assert tokens_of(ours) == tokens_of(theirs)
    ours, theirs = (one["choices"][0]["logprobs"]["token_logprobs"] for one in (ours, theirs))
    assert ours == pytest.approx(theirs, abs=1e-3)
