"""The plugin's settings, and the engine settings that it cannot serve."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvferry.client.errors import Error
from kvferry.sglang import versions

_PREFIX = "SGLANG_KVFERRY_"
_KEYS = ("SOCKET", "MODEL", "ATTACH_TIMEOUT", "ON_LOAD_FAILURE", "REUSE_MIN_TOKENS")
_LINKER = "kvferry.sglang.linker"

#: Engine settings that must be off, and why.
_SWITCHES = {
    "enable_memory_saver": "it remaps the pages that kvferry shares",
    "enable_unified_memory": "it moves pages under their ids",
    "enable_page_major_kv_layout": "it lays pages out in its own way",
    "enable_hisparse": "it keeps pages outside the pool",
    "enable_kv_cache_sharding": "it spreads pages over ranks",
    "enable_pd_role_switch": "a rank attaches in one role",
    "elastic_ep_backend": "it changes an engine's ranks",
    "enable_flexkv": "it knows a page by its tokens alone, whatever computed it",
    "disaggregation_enable_kv_checksum": "its checksums cover another backend's byte ranges",
}


@dataclass(frozen=True)
class Settings:
    socket: str
    #: Names the weights that the engine starts with, in place of their tensors.
    model: str | None
    attach_timeout: float
    #: A fetch that would save fewer tokens than this is skipped.
    reuse_min_tokens: int = 64


def read_settings(environ: Mapping[str, str]) -> Settings:
    given = {key.removeprefix(_PREFIX): environ[key] for key in environ if key.startswith(_PREFIX)}
    if unknown := sorted(set(given) - set(_KEYS)):
        known = ", ".join(_PREFIX + key for key in _KEYS)
        raise Error(f"{_PREFIX}{unknown[0]} is not a setting; kvferry knows {known}")
    if (policy := given.get("ON_LOAD_FAILURE", "fail")) != "fail":
        raise Error(
            f"{_PREFIX}ON_LOAD_FAILURE is {policy!r}, but an SGLang decode engine cannot recompute "
            "a prompt; use 'fail', and let the router retry"
        )
    text = given.get("ATTACH_TIMEOUT", "60")
    try:
        timeout = float(text)
    except ValueError:
        timeout = math.nan
    if not 0 <= timeout < math.inf:
        raise Error(f"{_PREFIX}ATTACH_TIMEOUT is {text!r}; it must be a number of seconds")
    least = given.get("REUSE_MIN_TOKENS", str(Settings.reuse_min_tokens)).strip()
    if not least.isdecimal():
        raise Error(f"{_PREFIX}REUSE_MIN_TOKENS is {least!r}; it must be a number of tokens")
    return Settings(given["SOCKET"], given.get("MODEL") or None, timeout, int(least))


def reuses(options: Mapping[str, Any]) -> bool:
    """Whether the engine's external linker is kvferry's."""
    config = options.get("unified_cache_external_linker_config") or {}
    is_on = options.get("enable_unified_cache_external_linker", False)
    return bool(is_on and config.get("linker_module_path") == _LINKER)


def refuse_unsupported(
    options: Mapping[str, Any], environ: Mapping[str, str] | None = None
) -> None:
    """``options`` has the server's arguments, as SGLang has resolved them."""
    mode, device = options["disaggregation_mode"], options["device"]
    if reuses(options) and not versions.LINKS:
        raise Error("reuse needs the linker of SGLang 1.0 or later; upgrade SGLang")
    if mode == "null" and not reuses(options):
        raise Error(
            f"{_PREFIX}SOCKET is set; pass --disaggregation-mode prefill or decode, or name "
            f"{_LINKER} as the external linker"
        )
    if (backend := options["disaggregation_transfer_backend"]) != "nixl" and mode != "null":
        raise Error(
            f"{_PREFIX}SOCKET is set, but the transfer backend is {backend}; kvferry answers to "
            "--disaggregation-transfer-backend nixl"
        )
    if device not in ("cpu", "cuda"):
        raise Error(f"kvferry maps KV caches on cpu and cuda devices, not on {device}")
    variables = {"SGLANG_DISAGG_STAGING_BUFFER": "the sidecar does its own staging"}
    if mode == "prefill" and not versions.RUST_SERVER_YIELDS_BOOTSTRAP:
        variables["SGLANG_RUST_SERVER"] = "before SGLang 0.5.23, it takes the bootstrap port"
    for name, why in variables.items():
        if (environ or {}).get(name, "").lower() in ("1", "true", "yes", "y"):
            raise Error(f"kvferry cannot serve a {mode} engine with {name} ({why}); unset it")

    refused = {name: why for name, why in _SWITCHES.items() if options[name]}
    if options["radix_cache_backend"] == "flexkv":
        refused["radix_cache_backend"] = _SWITCHES["enable_flexkv"]
    for name in ("attn_cp_size", "dcp_size"):
        if options[name] > 1:
            refused[name] = "it spreads a prompt's tokens over ranks in SGLang's own way"
    if options["disaggregation_decode_host_receive_threshold"] < 1:
        refused["disaggregation_decode_host_receive_threshold"] = "loads go only to the pool"
    if options["disaggregation_decode_allocation_policy"] != "early":
        refused["disaggregation_decode_allocation_policy"] = "prefill waits for decode's blocks"
    if options["pp_size"] > 1 and mode == "decode":
        refused["pp_size"] = "decode's stages cannot agree that a load has failed"
    if options["pp_size"] > 1 and options["optimistic_prefill_attempts"]:
        refused["optimistic_prefill_attempts"] = "prefill's stages could disagree on a request"
    if options["enable_hierarchical_cache"] and (mode == "decode" or device == "cpu"):
        refused["enable_hierarchical_cache"] = "it works only in a prefill engine on a GPU"
    if refused:
        named = "; ".join(f"--{name.replace('_', '-')} ({why})" for name, why in refused.items())
        raise Error(f"kvferry cannot serve a {mode} engine with {named}")

    backup = options["disaggregation_decode_retraction_backup"]
    if mode == "decode" and device == "cpu" and backup != "cpu_tensor":
        raise Error(
            "on CPU the pool moves to shared memory, which a host pool does not follow; pass "
            "--disaggregation-decode-retraction-backup cpu_tensor"
        )
    replicated = options["dp_size"] > 1 or options["attn_dp_size"] > 1
    if (
        mode == "prefill"
        and replicated
        and options["load_balance_method"] != "follow_bootstrap_room"
    ):
        raise Error(
            "decode finds prefill's replica by the room; pass "
            "--load-balance-method follow_bootstrap_room"
        )
