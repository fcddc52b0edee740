"""vLLM's real model classes, without weights, built in one process as any rank would."""

import math
import os
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.model_executor.models.transformers.fusers.moe import MoEBlockFuser
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.triton_utils import triton
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend
from vllm.v1.worker import workspace
from vllm.v1.worker.gpu import attn_utils

from kvferry.tensors import Placement
from kvferry.vllm.groups import Caches, read_caches
from kvferry.vllm.worker import shard as shards
from kvferry.vllm.worker.layout import Shard, describe

BLOCKS = 24
_GEMM = "vllm.model_executor.kernels.linear.cute_dsl.gemm_rs_ar"


class Wrong(AssertionError):
    """The connector is at fault, as opposed to vLLM failing to build the model."""


@dataclass(frozen=True)
class Rank:
    models: list
    #: The module of each cache, by name.
    layers: dict
    specs: dict
    caches: Caches
    shard: Shard

    def describe(self, name):
        """The groups of one cache, laid out head-major in a region of its own."""
        spec = self.specs[name]
        shape = BLOCKS, spec.num_heads, spec.num_states, spec.state_content_size_bytes
        place = Placement(0, 0, shape, torch.empty(shape, device="meta").stride())
        return describe(self.caches, {name: place}, self.shard)[0].groups


class _Hollow(torch.overrides.TorchFunctionMode):
    """Puts large tensors on the meta device. Some models read small ones as they are built."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros, torch.ones, torch.randn, torch.empty_like):
            size = kwargs.get("size") or (args if isinstance(args[0], int) else args[0])
            if math.prod(getattr(size, "shape", size)) > 1 << 14:
                kwargs = kwargs | {"device": "meta"}
        return function(*args, **kwargs)


def _backend(selected, attn_selector_config, **_):
    """A GPU's backends, since the CPU's take few head sizes and no sparse attention."""
    if attn_selector_config.use_mla:
        sparse = attn_selector_config.use_sparse
        return (Backend.FLASHMLA_SPARSE if sparse else Backend.TRITON_MLA).get_path()
    return Backend.TRITON_ATTN.get_path()


@contextmanager
def simulation():
    """Gives a folder. Undoes, at its end, what configurations and models leave in the process."""
    # Kimi imports a GPU kernel, which cannot be imported here, to ask whether it is wanted.
    sys.modules.setdefault(_GEMM, MagicMock(maybe_init_gemm_rs_ar=lambda *_, **__: False))
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(workspace, "_manager", workspace.WorkspaceManager(torch.device("meta"))),
        patch.dict(os.environ, HF_HUB_OFFLINE="1"),
        patch.dict(rotary_embedding._ROPE_DICT, clear=True),
        patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),
        # Tracing a router of experts takes seconds, and leaves attention as it was.
        patch.object(MoEBlockFuser, "match", lambda *_, **__: None),
        patch.multiple(torch.cuda, Stream=MagicMock, Event=MagicMock),
        patch.object(experts, "select_unquantized_moe_backend", lambda **_: (MagicMock(), None)),
        patch.object(current_platform, "get_device_capability", lambda *_: DeviceCapability(9, 0)),
        # The CPU's own adjustments would change block sizes, and on 0.35 ask for a compiler.
        patch.object(current_platform, "check_and_update_config", lambda _: None),
        patch.object(triton, "set_allocator", MagicMock(), create=True),
        patch.object(current_platform, "get_attn_backend_cls", _backend),
    ):
        yield folder


def configure(folder, hf_config, **flags):
    folder = tempfile.mkdtemp(dir=folder)
    hf_config.save_pretrained(folder)
    usual = {"skip_tokenizer_init": True, "enforce_eager": True, "language_model_only": True}
    usual |= {"dtype": "bfloat16", "max_model_len": 64, "enable_prefix_caching": False}
    return EngineArgs(folder, **usual | flags).create_engine_config()


def _group(rank=0, size=1):
    group = SimpleNamespace(rank=rank, rank_in_group=rank, local_rank=rank, world_size=size)
    group.is_first_rank, group.is_last_rank = rank == 0, rank == size - 1
    group.device_group = group.cpu_group = SimpleNamespace(rank=lambda: rank, size=lambda: size)
    group.ranks, group.device_communicator, group.unique_name = list(range(size)), None, "group"
    return group


@contextmanager
def rank_of(config, tp_rank=0, tp=1, stage=0, pp=1, drafter=None):
    """``drafter`` is a class to build beside the target, on the last stage."""
    groups = {"_TP": _group(tp_rank, tp), "_PP": _group(stage, pp)}
    groups |= {name: _group(tp_rank, tp) for name in ("_WORLD", "_EP", "_ETP")}
    groups |= {name: _group() for name in ("_DP", "_DCP", "_PCP")}
    parallel = config.parallel_config
    parallel.tensor_parallel_size, parallel.pipeline_parallel_size = tp, pp
    parallel.rank = stage * tp + tp_rank
    context = config.compilation_config.static_forward_context
    context.clear()
    with patch.multiple(parallel_state, create=True, **groups), set_current_vllm_config(config):
        with set_default_torch_dtype(config.model_config.dtype), _Hollow():
            models = [initialize_model(config)]
            if drafter and stage == pp - 1:
                models.append(drafter(vllm_config=config))
        specs, caches = _caches(config)
        with patch.object(shards, "models", lambda: models):
            try:
                shard = shards.read_shard(config, BLOCKS, torch.device("cuda"), list(specs))
            except Exception as error:
                raise Wrong(f"the connector could not read the rank: {error!r}") from error
        yield Rank(models, {name: context[name] for name in specs}, specs, caches, shard)


def _caches(config):
    """Each cache's spec, and a group for each."""
    if hasattr(interface, "KVCacheGroup"):
        layers = attn_utils.get_kv_cache_layer_configs(config)
        groups = [interface.KVCacheGroup.from_layers({name: one}) for name, one in layers.items()]
    else:
        layers = attn_utils.get_kv_cache_spec(config)
        groups = [interface.KVCacheGroupSpec([name], one) for name, one in layers.items()]
    caches = read_caches(config, interface.KVCacheConfig(BLOCKS, [], groups))
    specs = {name: spec for group in caches.groups for name, spec in group.specs.items()}
    return specs, caches
