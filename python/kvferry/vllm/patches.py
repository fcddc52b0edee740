"""Every method of vLLM's that the connector wraps for lack of a hook, and how it does so.

An engine that lacks one is refused at start, by the process that needs it.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from kvferry.vllm.versions import VERSIONS, installed


class Need(Enum):
    """Who needs a patch. Other processes have no use for the modules that its check imports."""

    ENGINE = auto()
    WORKER = auto()
    REUSE = auto()
    EVENTS = auto()
    MEDIA = auto()
    API_SERVER = auto()


_CORE = "vllm.v1.engine.core:EngineCore"
_INPUTS = "vllm.multimodal.processing.inputs:ProcessorInputs"
_LOADERS = "vllm.model_executor.model_loader"
_POOL = "vllm.v1.core.block_pool:BlockPool"
_PROCESSOR = "vllm.v1.engine.input_processor:InputProcessor"
_RESPONSES = "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_WRAPPER = "vllm.v1.worker.worker_base:WorkerWrapperBase"


class Patch(Enum):
    # The tensors that are loaded. A worker's connector is made only after that.
    INIT_DEVICE = Need.ENGINE, f"{_WRAPPER}.init_device"
    CREATE_MODEL = Need.WORKER, f"{_LOADERS}.base_loader:BaseModelLoader.create_model"
    OPEN_WEIGHTS = (
        Need.WORKER,
        f"{_LOADERS}.default_loader:DefaultModelLoader._get_weights_iterator",
    )
    FIND_WEIGHTS = Need.WORKER, f"{_LOADERS}.default_loader:DefaultModelLoader._prepare_weights"
    # The measuring of free memory for an extensible cache, which also comes before the connector.
    PLAN_CACHE = Need.ENGINE, f"{_WRAPPER}.initialize_from_config"
    WARM_UP = Need.WORKER, f"{_WORKER}.compile_or_warm_up_model"
    # Whatever may change the weights or an adapter.
    ADD_REQUEST = Need.ENGINE, f"{_CORE}.add_request"
    ADD_LORA = Need.ENGINE, f"{_CORE}.add_lora"
    CALL_WORKERS = Need.ENGINE, f"{_CORE}.collective_rpc"
    SET_VERSION = Need.ENGINE, f"{_CORE}.set_weight_version"
    WAKE_ENGINE = Need.ENGINE, f"{_CORE}.wake_up"
    LOAD_ADAPTER = Need.WORKER, "vllm.lora.worker_manager:WorkerLoRAManager._load_adapter"
    # The moment before a step is scheduled, and whether the engine is paused.
    SCHEDULE = Need.ENGINE, "vllm.v1.core.sched.scheduler:Scheduler.schedule"
    # A request, while it is still on the input thread.
    MAKE_REQUEST = Need.ENGINE, f"{_CORE}.preprocess_add_request"
    # Weights that leave memory, and before vLLM 0.35 pages too.
    SLEEP = Need.WORKER, f"{_WORKER}.sleep"
    WAKE_WORKER = Need.WORKER, f"{_WORKER}.wake_up"
    DISCARD = Need.WORKER, f"{_WORKER}.discard"
    # Shared blocks that are about to change. vLLM 0.36 on a GPU has a hook for the last.
    ALLOCATE = Need.REUSE, f"{_POOL}.get_new_blocks"
    RESET_POOL = Need.REUSE, f"{_POOL}.reset_prefix_cache"
    RESET_ENGINE = Need.REUSE, f"{_CORE}.reset_prefix_cache"
    # A sleep resets the connector as a user's reset does, and must leave the node's cache alone.
    SLEEP_ENGINE = Need.REUSE, f"{_CORE}.sleep"
    EXECUTE = Need.WORKER, "vllm.v1.worker.gpu.model_runner:GPUModelRunner.execute_model"
    # KV events, whose settings vLLM has read before it builds a connector.
    TAKE_EVENTS = Need.EVENTS, "vllm.v1.core.kv_cache_manager:KVCacheManager.take_events"
    # Media, which must be named by their content alone.
    NUMBER_MEDIA = Need.MEDIA, "vllm.renderers.base:BaseRenderer._process_mm_uuids"
    HASH_MEDIA = Need.MEDIA, f"{_INPUTS}.get_mm_hashes"
    IDENTIFY_MEDIUM = Need.MEDIA, f"{_PROCESSOR}._get_mm_identifier"
    # The router's id of a request, which the Responses API does not pass on.
    START_FRONT_END = Need.ENGINE, f"{_PROCESSOR}.__init__"
    CREATE_RESPONSE = Need.API_SERVER, f"{_RESPONSES}.create_responses"

    def __init__(self, need: Need, target: str) -> None:
        self.need, self.target = need, target
        self.owner, _, self.method = target.rpartition(".")

    def definers(self) -> list[type]:
        """Each class that defines the method, among its owner and the subclasses now loaded."""
        VERSIONS.require(installed(), [self.target])
        found, waiting = [], [pkgutil.resolve_name(self.owner)]
        while waiting:
            one = waiting.pop()
            waiting += one.__subclasses__()
            found += [one] if self.method in vars(one) else []
        return found


def require(need: Need) -> None:
    VERSIONS.require(installed(), [patch.target for patch in Patch if patch.need is need])


class Watch:
    """Applies patches, until it is closed.

    A patch goes on vLLM's classes, and a listener's arguments then begin with the instance. With
    ``on``, it goes on that one object instead.
    """

    def __init__(self) -> None:
        self._listeners: dict[object, Callable[..., Any]] = {}

    def around(self, patch: Patch, listener: Callable[..., Any], on: object = None) -> None:
        """``listener`` gets the method and its arguments, and calls it."""
        for owner in patch.definers() if on is None else [on]:
            self._wrap(owner, patch.method, listener)

    def before(self, patch: Patch, listener: Callable[..., object], on: object = None) -> None:
        """``listener`` gets the method's arguments."""

        def tell_first(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            listener(*arguments, **keywords)
            return method(*arguments, **keywords)

        self.around(patch, tell_first, on)

    def after(self, patch: Patch, listener: Callable[..., object], on: object = None) -> None:
        """``listener`` gets the method's result, and then its positional arguments."""

        def tell_last(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            listener(result, *arguments)
            return result

        self.around(patch, tell_last, on)

    def close(self) -> None:
        """The wrappers stay, since others may have wrapped them in turn, but tell no one."""
        self._listeners.clear()

    def _wrap(self, owner: object, name: str, listener: Callable[..., Any]) -> None:
        method, listeners, key = getattr(owner, name), self._listeners, object()
        listeners[key] = listener

        @functools.wraps(method)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            if key in listeners:
                return listeners[key](method, *arguments, **keywords)
            return method(*arguments, **keywords)

        setattr(owner, name, watched)
