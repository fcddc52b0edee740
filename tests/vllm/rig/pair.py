"""Stepped engines with real sidecars, and the fixtures that test_schedulers.py's checks use."""

import os
import random

import pytest
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.engine import FinishReason

import vllm
from harness import Cluster, wait_for
from kvferry import params
from rig import tiny
from rig.engine import TO_PREFILL
from rig.fleet import LONG_TTL
from rig.planned import Planned
from rig.stepped import Stepped

_random = random.Random(0)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    assert vllm.__version__ == os.environ["TEST_VLLM_VERSION"]
    load_general_plugins()
    # The CPU platform turns asynchronous scheduling off, and from 0.35 insists on its kernels.
    type(current_platform).check_and_update_config = staticmethod(lambda config: None)
    return tiny.save_config("dense", tmp_path_factory.mktemp("model"))


class Pair:
    def __init__(self, cluster, model):
        self.cluster, self._model, self.engines = cluster, model, []

    def engine(self, role, policy="fail", multi=False, sidecar=None, extra=None, **options):
        """With ``family``, it has the caches of that model, and not made-up ones."""
        sidecar = sidecar or self.cluster.sidecar(transport="tcp", lease_ttl=LONG_TTL)
        config = {"kv_connector": "KvFerryConnector", "kv_role": role}
        config["kv_connector_extra_config"] = {"socket": sidecar.socket} | (extra or {})
        if multi:
            children = {"kv_connector_extra_config": {"connectors": [config]}}
            config = {"kv_connector": "MultiConnector", "kv_role": role} | children
        kind = Planned if "family" in options else Stepped
        engine = kind(self._model, config | {"kv_load_failure_policy": policy}, **options)
        engine.sidecar = sidecar
        self.engines.append(engine)
        return engine

    def until(self, condition):
        def stepped():
            for engine in self.engines:
                engine.step()
            return condition()

        return wait_for(stepped, timeout=120)

    def finish(self, engine, name):
        return self.until(lambda: engine.ended.get(name))

    def serves(self, engine, name):
        """How many tokens of its prompt the engine computed for a request that must succeed."""
        assert self.finish(engine, name).finish_reason == FinishReason.LENGTH
        return engine.computed[name]

    def ticket(self, prefill, prompt):
        return self.finish(prefill, prefill.add(prompt, TO_PREFILL)).kv_transfer_params

    def identity(self, prefill):
        ticket = self.ticket(prefill, new_prompt(5))
        params.release(prefill.sidecar.socket, ticket)
        return params.identity_of(ticket)

    def settle(self):
        self.until(lambda: not any(engine.pinned() for engine in self.engines))


@pytest.fixture
def pair(model):
    with Cluster() as cluster:
        pair = Pair(cluster, model)
        try:
            yield pair
            pair.settle()
            cluster.wait_idle()
        finally:
            for engine in pair.engines:
                engine.close()


def new_prompt(length):
    return _random.choices(range(3, tiny.VOCABULARY), k=length)


def both(identity):
    return [one["kv_transfer_params"] for one in params.for_both({}, identity)]
