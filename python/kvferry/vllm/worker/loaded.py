"""Following the models of a worker's process, from before they are loaded.

vLLM makes a worker's connector only after that, so the plugin starts this.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from kvferry.vllm.patches import Patch, Watch
from kvferry.vllm.siblings import uses_kvferry

if TYPE_CHECKING:
    from kvferry.weights import Weights

#: vLLM's worker, unless this process has none or the plugin came too late.
worker: Any = None
#: Those of the models that its loaders have built: the target's, and then any drafter's.
weights: list[Weights] = []
_watch = Watch()


def follow_worker() -> None:
    _watch.before(Patch.INIT_DEVICE, _starting)


def _starting(wrapper: Any) -> None:
    global worker
    if uses_kvferry(wrapper.vllm_config.kv_transfer_config):
        worker = wrapper.worker
        weights.clear()
        _follow_loaders()


@functools.cache
def _follow_loaders() -> None:
    from kvferry.weights import Weights

    prefix = ""

    def opening(_loader: object, source: Any) -> None:
        nonlocal prefix
        prefix = source.prefix

    def found(prepared: tuple[Any, ...], *_: object) -> None:
        _, files, are_safetensors, *_rest = prepared
        if are_safetensors and Weights.loading is not None:
            Weights.loading.add_files(files, prefix)

    _watch.after(Patch.CREATE_MODEL, lambda model, *_: weights.append(Weights(model)))
    _watch.before(Patch.OPEN_WEIGHTS, opening)
    _watch.after(Patch.FIND_WEIGHTS, found)


def forget() -> None:
    """Lets an engine that has shut down give its memory back."""
    global worker
    worker = None
    weights.clear()


def models() -> list[Any]:
    """The root modules: the target, and then any drafter."""
    built = [one.model for one in weights]
    return built or ([worker.get_model()] if worker is not None else [])
