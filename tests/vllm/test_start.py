"""What the connector says at start about vLLM's version and the connectors beside it."""

import logging

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

import kvferry
import kvferry.vllm
import vllm
from kvferry.vllm import versions
from kvferry.vllm.settings import Settings
from kvferry.vllm.siblings import refuse_rivals, uses_kvferry
from kvferry.vllm.worker.origin import made_with


@pytest.mark.parametrize(
    ("version", "warns"),
    [("0.31.0", 0), ("0.36.2+cu130", 0), ("0.30.9", 1), ("0.37.0rc1", 1), ("0.4.0", 1), ("dev", 1)],
)
def test_a_version_outside_the_tested_range_gets_one_warning(version, warns, caplog, monkeypatch):
    logger = logging.getLogger("vllm.kvferry")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    monkeypatch.setattr(vllm, "__version__", version)
    versions.warn_if_untested()
    assert ["0.31 to 0.36" in line for line in caplog.messages] == [True] * warns


def test_a_missing_hook_is_refused_with_the_versions_that_work(monkeypatch):
    monkeypatch.delattr(KVConnectorBase_V1, "on_new_request")
    with pytest.raises(kvferry.Error, match=r"on_new_request.*from 0\.31 to 0\.36"):
        kvferry.vllm.KvFerryConnector  # noqa: B018


def multi(*names):
    children = {"connectors": [{"kv_connector": name, "kv_role": "kv_both"} for name in names]}
    return KVTransferConfig("MultiConnector", kv_role="kv_both", kv_connector_extra_config=children)


def test_a_second_connector_that_hands_off_is_refused_and_a_store_is_not():
    refuse_rivals(multi("OffloadingConnector", "KvFerryConnector"))
    with pytest.raises(kvferry.Error, match="KvFerryConnector and NixlConnector"):
        refuse_rivals(multi("KvFerryConnector", "NixlConnector"))


def test_an_engine_without_the_connector_is_left_alone():
    configs = None, multi("NixlConnector"), multi("ExampleConnector", "KvFerryConnector")
    assert list(map(uses_kvferry, configs)) == [False, False, True]


def test_the_packing_code_is_named():
    def found(packings=(), **settings):
        return made_with(Settings("s", "m", 1, "kv_both", "fail", **settings), packings)

    assert found() == {}
    assert found(["CPU_ATTN"]) == {"pages packed by": f"vLLM {versions.installed()}"}
    assert found(["CPU_ATTN"], page_format="mine") == {"pages packed by": "mine"}
