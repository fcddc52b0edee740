"""A worker's half of the engine's identity: what it has loaded, and how it computes.

The scheduler's `epochs` calls the functions at the end in each worker's process.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kvferry import lora
from kvferry.client import checkpoint
from kvferry.client.errors import Error
from kvferry.client.rank import Rank
from kvferry.identity import (
    DRAFTER,
    TARGET,
    Identity,
    Naming,
    Part,
    code_fields,
    fields_of,
    rotary_fields,
)
from kvferry.vllm.commands import Epoch
from kvferry.vllm.patches import Patch, Watch
from kvferry.vllm.settings import Settings
from kvferry.vllm.worker import loaded
from kvferry.vllm.worker.origin import drafter_of
from kvferry.weights import Reading, Weights

logger = logging.getLogger("vllm.kvferry")

#: Beyond the model's own configuration, by the part of vLLM's that has them.
_FLAGS = {
    "model_config": ("dtype", "quantization", "quantization_config"),
    "attention_config": ("use_non_causal",),
}
_MEDIA_FLAGS = (
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "mm_processor_kwargs",
    "video_pruning_method",
    "video_pruning_rate",
)
_NO_WEIGHTS = Reading(checkpoint.name_of({}), True, False, False, 0)
# Adapters that are remembered. vLLM keeps far fewer loaded.
_MAX_ADAPTERS = 1 << 16


class Follower:
    """Keeps a rank attached under the identity of what its worker now computes with."""

    #: That of this process's worker.
    current: Follower | None = None

    def __init__(self, vllm_config: Any, settings: Settings) -> None:
        self._config = vllm_config
        self._timeout = settings.attach_timeout
        self._naming = Naming(settings.model, _name_dummy_weights(vllm_config))
        self._weights = _weights_by_role(vllm_config)
        self._asleep = False
        self._rank: Rank
        self.identity: Identity
        #: How often the identity has changed.
        self.number = 0
        #: By id, the name of what was last loaded for each adapter. It is empty if it has none.
        self._adapters: dict[int, str] = {}
        self._adapters_changed = False
        self._part: Part | None = None

    def part(self) -> Part:
        if self._part is None or self._weights_changed():
            readings = {role: weights.read() for role, weights in self._weights.items()}
            self._part = Part(readings or {TARGET: _NO_WEIGHTS}, sorted(set(self._settings())))
        return self._part

    def begin(self, parts: Sequence[Part]) -> Identity:
        self.identity = self._naming.identity(parts)
        self._warn_if_alone("this engine's loader did not show its tensors", 'set "model"')
        return self.identity

    def follow(self, rank: Rank, watch: Watch) -> None:
        self._rank, Follower.current = rank, self
        watch.around(Patch.LOAD_ADAPTER, self._load_adapter)

    def close(self) -> None:
        if Follower.current is self:
            Follower.current = None
            loaded.forget()

    @property
    def has_news(self) -> bool:
        """Whether weights or adapters have been loaded since the scheduler last asked."""
        return self._adapters_changed or self._weights_changed()

    def has_weights_of(self, epoch: Epoch) -> bool:
        return epoch.number == self.number and not self._weights_changed()

    def computed(self, epoch: Epoch) -> bool:
        """Whether the steps so far had what the scheduler took them to have."""
        adapter = self._adapters.get(epoch.adapter_id, epoch.adapter)
        return self.has_weights_of(epoch) and adapter == epoch.adapter

    def expect_change(self) -> None:
        if not self._asleep:
            self._part = None
            for weights in self._weights.values():
                weights.expect_change()

    def lose_weights(self) -> None:
        """A deep sleep discards them, and whatever comes back must be compared."""
        self.expect_change()
        self._asleep = True

    def regain_weights(self) -> None:
        self._asleep = False

    def read(self) -> tuple[Part, dict[int, str]] | None:
        if self._asleep:
            return None
        self._adapters_changed = False
        return self.part(), dict(self._adapters)

    def adopt(self, parts: Sequence[Part], version: str | None) -> str | None:
        """Returns the identity's new name, if it has changed."""
        identity = self._naming.identity(parts, version)
        if identity == self.identity:
            return None
        self.identity, self.number = identity, self.number + 1
        logger.info("kvferry: the weights are now %r", identity.model)
        self._warn_if_alone("the weights were edited in place", "set a new weight version")
        if not self._rank.rename(identity.model, identity.settings, self._timeout):
            logger.info("kvferry: handoffs go on once this rank has attached again")
        return identity.text()

    def _weights_changed(self) -> bool:
        return any(weights.changed for weights in self._weights.values())

    def _warn_if_alone(self, why: str, remedy: str) -> None:
        if self.identity.is_alone:
            logger.warning(
                "kvferry: %s, so it matches only itself, and exchanges no page with another; %s "
                "alike on engines that have the same weights",
                why,
                remedy,
            )

    def _settings(self) -> Iterator[tuple[str, str]]:
        config, model = self._config, self._config.model_config
        yield from fields_of(model.hf_config)
        for section, names in _FLAGS.items():
            for name in names:
                value = getattr(getattr(config, section), name, None)
                yield from fields_of(value or None, f"--{name.replace('_', '-')}")
        if (media := model.multimodal_config) is not None:
            yield from fields_of(model.hf_image_processor_config, "image_processor")
            for name in _MEDIA_FLAGS:
                yield from fields_of(getattr(media, name, None), f"--{name.replace('_', '-')}")
        if drafter := drafter_of(config):
            yield from fields_of(config.speculative_config.method, "drafter.method")
            yield from fields_of(drafter.hf_config, "drafter")
        for role, weights in self._weights.items():
            prefix = "" if role == TARGET else "drafter."
            root = weights.model
            built = [*code_fields(root), *rotary_fields(root), *scale_fields(config, root)]
            yield from ((prefix + name, value) for name, value in built)

    def _load_adapter(self, load: Any, manager: object, request: Any) -> Any:
        """vLLM reads an adapter again after evicting it, and with `load_inplace` in every step."""
        from vllm.lora.request import LoRARequest
        from vllm.lora.utils import get_adapter_absolute_path

        if type(request) is LoRARequest:
            folder = get_adapter_absolute_path(request.lora_path)
            before, adapter = lora.stamp(folder), load(manager, request)
            name = lora.name_adapter(folder)
            name = name if name and lora.stamp(folder) == before else ""
        else:
            # Trainers make requests of their own, which carry the tensors.
            adapter = load(manager, request)
            name = _name_loaded_adapter(adapter)
        self._adapters_changed |= self._adapters.pop(request.lora_int_id, None) != name
        self._adapters[request.lora_int_id] = name
        if len(self._adapters) > _MAX_ADAPTERS:
            del self._adapters[next(iter(self._adapters))]
        return adapter


def _weights_by_role(vllm_config: Any) -> dict[str, Weights]:
    if loaded.worker is None:
        layers = vllm_config.compilation_config.static_forward_context.values()
        if any(isinstance(layer, torch.nn.Module) for layer in layers):
            raise Error(
                "kvferry's plugin did not run before this worker loaded its model, so it cannot "
                "name the weights; install kvferry with pip, and add it to any VLLM_PLUGINS"
            )
        return {}
    found = {}
    has_drafter = drafter_of(vllm_config) is not None
    drafter = loaded.worker.get_draft_model() if has_drafter else None
    for role, model in ((TARGET, loaded.worker.get_model()), (DRAFTER, drafter)):
        if isinstance(model, torch.nn.Module):
            # Some loaders build a model in their own way, and so no tensor of it has been seen.
            seen = (one for one in loaded.weights if one.model is model)
            found[role] = next(seen, None) or Weights(model)
            found[role].start()
    return found


def _name_dummy_weights(vllm_config: Any) -> str | None:
    """Each rank fills its own shards from one seed."""
    if vllm_config.load_config.load_format != "dummy":
        return None
    parallel = vllm_config.parallel_config
    experts = parallel.data_parallel_size if parallel.enable_expert_parallel else None
    return (
        f"dummy weights on {vllm_config.device_config.device_type} at TP "
        f"{parallel.tensor_parallel_size}" + (f" with experts over DP {experts}" if experts else "")
    )


def scale_fields(vllm_config: Any, model: torch.nn.Module) -> Iterator[tuple[str, str]]:
    """What each layer's keys and values are divided by, in a quantized cache."""
    scheme = getattr(vllm_config.quant_config, "kv_cache_scheme", None) or {}
    if scheme.get("strategy") == "attn_head":
        # A rank has only its own heads' scales. They come from the checkpoint and nowhere else.
        return
    for path, layer in model.named_modules():
        if getattr(layer, "kv_cache_dtype", "auto") not in ("auto", "float16", "bfloat16"):
            for part in "kv":
                scale = getattr(layer, f"_{part}_scale_float", 1.0)
                yield from fields_of(scale if scale != 1 else None, f"{path}.{part}_scale")


def _name_loaded_adapter(adapter: Any) -> str:
    digests = {}
    for module, layer in adapter.loras.items():
        for side in ("lora_a", "lora_b"):
            tensor, name = getattr(layer, side), f"{module}.{side} times {layer.scaling}"
            if not isinstance(tensor, torch.Tensor):
                return ""
            sample = checkpoint.sample_tensor(name, tensor)
            digests[name] = checkpoint.digest_tensor(name, tensor, sample)
    return checkpoint.name_of(digests)


# For vLLM's `collective_rpc`, which gives each the worker.


def expect_change(_worker: object) -> None:
    if Follower.current is not None:
        Follower.current.expect_change()


def read(_worker: object) -> tuple[Part, dict[int, str]] | None:
    """None while the weights are out of memory."""
    return Follower.current.read() if Follower.current else None


def adopt(_worker: object, parts: Sequence[Part], version: str | None) -> str | None:
    return Follower.current.adopt(parts, version) if Follower.current else None
