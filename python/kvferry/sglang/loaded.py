"""Following what a scheduler's process loads: its models, and its LoRA adapters."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kvferry.identity import fields_of
from kvferry.weights import Weights

Original = Callable[..., Any]

# These say where an adapter came from.
_ORIGIN = ("base_model_name_or_path", "revision", "peft_version")


@dataclass(frozen=True)
class Model:
    #: SGLang's ``ModelRunner``.
    runner: Any
    weights: Weights
    #: Its configuration from before it was built, which pads it to suit the parallelism.
    config: dict[str, str]


class Loaded:
    """Each method is a hook."""

    def __init__(self) -> None:
        #: The target, and then any drafters.
        self.models: list[Model] = []
        self._built: list[Weights] | None = None
        #: What the loader puts before the names in the files that it is opening, if that is all.
        self._prefix: str | None = None

    def load_model(self, original: Original, runner: Any) -> None:
        config, self._built = dict(fields_of(runner.model_config.hf_config)), []
        original(runner)
        followed = [one for one in self._built if one.model is runner.model]
        self.models.append(
            Model(runner, followed[0] if followed else Weights(runner.model), config)
        )
        self._built = None

    def build(self, original: Original, *args: Any, **options: Any) -> Any:
        model = original(*args, **options)
        if self._built is not None:
            self._built.append(Weights(model))
        return model

    def open(self, original: Original, loader: Any, source: Any, **options: Any) -> Any:
        # A drafter of several layers is given only some of the tensors, under other names.
        self._prefix = source.prefix if loader.load_config.draft_model_idx is None else None
        try:
            return original(loader, source, **options)
        finally:
            self._prefix = None

    def read(self, original: Original, files: list[str], *args: Any, **options: Any) -> Any:
        prefix, tensors = self._prefix, original(files, *args, **options)

        def named() -> Iterator[Any]:
            # An update opens its files before it calls the model, which is only now reading.
            if Weights.loading is not None and prefix is not None:
                Weights.loading.add_files(list(files), prefix)
            yield from tensors

        return named()


def load_adapter_tensor(
    original: Original, adapter: Any, name: str, tensor: torch.Tensor, *args: Any
) -> None:
    """An adapter's every tensor comes this way, from a folder, from the Hub or from memory."""
    # SGLang would keep a mapping of the file, whose bytes change if it is written again.
    tensor = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    digest = hashlib.sha256(f"{name!r} {tensor.dtype} {list(tensor.shape)} ".encode())
    digest.update(tensor.view(-1).view(torch.uint8).numpy())
    vars(adapter).setdefault("kvferry_digests", {})[name] = digest.digest()
    original(adapter, name, tensor, *args)


def name_adapter(adapter: Any) -> str:
    """Of SGLang's ``LoRAAdapter``, by what it has loaded."""
    if "kvferry_name" not in vars(adapter):
        config = {k: v for k, v in adapter.config.hf_config.items() if k not in _ORIGIN}
        if not isinstance(config["target_modules"], str):
            # PEFT writes them in any order.
            config["target_modules"] = set(config["target_modules"])
        tensors = sorted(vars(adapter).get("kvferry_digests", {}).values())
        described = repr((sorted(fields_of(config)), adapter.config.added_tokens_config, tensors))
        adapter.kvferry_name = hashlib.sha256(described.encode()).hexdigest()[:32]
    return str(adapter.kvferry_name)
