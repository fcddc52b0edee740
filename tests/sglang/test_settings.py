"""What the plugin refuses at start, and that it stays out of engines that did not ask for it."""

import dataclasses
import importlib
import subprocess
import sys

import pytest
from sglang.srt.arg_groups.arg_utils import record_fields
from sglang.srt.environ import envs
from sglang.srt.server_args import ServerArgs

import kvferry.sglang
import sglang
from kvferry.sglang import versions
from kvferry.sglang.settings import Settings, read_settings, refuse_unsupported

SOCKET = {"SGLANG_KVFERRY_SOCKET": "/run/kvferry.sock"}


def options(**changes):
    """SGLang's own defaults, so that a renamed argument fails here."""
    defaults = {field.name: field.default for field in record_fields(ServerArgs)}
    chosen = {"disaggregation_mode": "prefill", "disaggregation_transfer_backend": "nixl"}
    chosen |= {"device": "cuda", **changes}
    assert set(chosen) <= set(versions.server_options(defaults))
    return versions.server_options(defaults | chosen)


def test_without_its_variable_the_plugin_imports_nothing_of_sglang():
    script = """
import importlib.metadata, sys
(plugin,) = importlib.metadata.entry_points(group="sglang.srt.plugins", name="kvferry")
plugin.load()()
print([name for name in sys.modules if name.startswith(("sglang", "torch", "kvferry.sglang."))])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_recompute_stops_the_engine_at_start(monkeypatch):
    for name, value in (SOCKET | {"SGLANG_KVFERRY_ON_LOAD_FAILURE": "recompute"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="cannot recompute"):
        kvferry.sglang.register()


def test_settings_are_read():
    assert read_settings(SOCKET) == Settings("/run/kvferry.sock", None, 60)
    more = {"SGLANG_KVFERRY_MODEL": "m", "SGLANG_KVFERRY_ATTACH_TIMEOUT": "1.5"}
    more["SGLANG_KVFERRY_REUSE_MIN_TOKENS"] = " 8"
    assert dataclasses.astuple(read_settings(SOCKET | more))[1:] == ("m", 1.5, 8)


@pytest.mark.parametrize(
    ("key", "value"), [("MODLE", "m"), ("ATTACH_TIMEOUT", "soon"), ("REUSE_MIN_TOKENS", "-1")]
)
def test_a_bad_setting_is_named(key, value):
    with pytest.raises(kvferry.Error, match=f"SGLANG_KVFERRY_{key} is"):
        read_settings(SOCKET | {f"SGLANG_KVFERRY_{key}": value})


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"disaggregation_mode": "null"}, "--disaggregation-mode"),
        ({"disaggregation_transfer_backend": "mooncake"}, "--disaggregation-transfer-backend nixl"),
        ({"device": "xpu"}, "not on xpu"),
        ({"disaggregation_decode_allocation_policy": "prefill_complete"}, "allocation-policy"),
        ({"disaggregation_decode_host_receive_threshold": 0.5}, "host-receive-threshold"),
        ({"enable_memory_saver": True}, "--enable-memory-saver"),
        ({"enable_flexkv": True}, "--enable-flexkv"),
        ({"radix_cache_backend": "flexkv"}, "--radix-cache-backend"),
        ({"dcp_size": 2}, "--dcp-size"),
        ({"disaggregation_mode": "decode", "pp_size": 2}, "--pp-size"),
        ({"pp_size": 2, "optimistic_prefill_attempts": 1}, "--optimistic-prefill-attempts"),
        ({"device": "cpu", "enable_hierarchical_cache": True}, "--enable-hierarchical-cache"),
        ({"disaggregation_mode": "decode", "device": "cpu"}, "cpu_tensor"),
        ({"dp_size": 2, "load_balance_method": "round_robin"}, "follow_bootstrap_room"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(changes, named):
    refuse_unsupported(options())
    with pytest.raises(kvferry.Error, match=named):
        refuse_unsupported(options(**changes))


@pytest.mark.parametrize(
    "name",
    ["SGLANG_DISAGG_STAGING_BUFFER", *["SGLANG_RUST_SERVER"] * (sglang.__version__ == "0.5.21")],
)
def test_a_variable_that_cannot_be_served_is_refused_by_name(name):
    assert hasattr(envs, name)
    refuse_unsupported(options(), {name: "0"})
    with pytest.raises(kvferry.Error, match=name):
        refuse_unsupported(options(), {name: "true"})


def test_this_version_is_listed_as_tested():
    assert sglang.__version__ in kvferry.sglang.TESTED


@pytest.mark.parametrize(
    ("version", "warnings"), [("0.5.9", 1), ("0.5.22.post1", 0), ("1.0.1", 0), ("1.0.10", 1)]
)
def test_a_version_outside_the_tested_range_is_warned_of(monkeypatch, caplog, version, warnings):
    monkeypatch.setattr(sglang, "__version__", version)
    versions.warn_if_untested()
    assert caplog.text.count("outside the tested range, 0.5.21 to 1.0.1") == warnings


@pytest.mark.parametrize(
    "hook",
    [
        "disaggregation.prefill.PrefillBootstrapQueue.create_sender",
        "model_loader.loader._initialize_model",
        "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager.check_weights",
    ],
)
def test_a_missing_hook_stops_the_engine_and_names_the_versions_that_work(monkeypatch, hook):
    monkeypatch.setenv(*next(iter(SOCKET.items())))
    importlib.import_module("kvferry.sglang.hooks")
    monkeypatch.delattr(f"sglang.srt.{hook}")
    with pytest.raises(
        SystemExit, match=hook.rpartition(".")[2] + r".*0\.5\.21, 0\.5\.23, 1\.0\.1"
    ):
        kvferry.sglang.register()
