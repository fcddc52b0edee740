"""One rank of any of SGLang's model classes, built with no memory and no other process."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.linear import QKVParallelLinear
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import get_context, get_parallel


def _group(rank=0, size=1):
    ends = {"is_first_rank": rank == 0, "is_last_rank": rank == size - 1}
    ends |= {"rank": rank, "cpu_group": None, "device_group": None}
    return SimpleNamespace(rank_in_group=rank, world_size=size, ranks=list(range(size)), **ends)


@contextmanager
def as_rank(rank, size):
    place = {"pp_rank": 0, "pp_group": _group(), "attn_dp_rank": 0, "attn_cp_rank": 0}
    place |= {"moe_ep_rank": 0, "moe_ep_group": _group(), "moe_dp_rank": 0}
    for name in ("tp", "attn_tp", "moe_tp"):
        place |= {f"{name}_rank": rank, f"{name}_group": _group(rank, size)}
    place["world_group"] = _group(rank, size)
    flags = {"tp_size": size, "device": "cpu", "attention_backend": "torch_native"}
    with get_context().override_server_args(**flags), get_parallel().override(**place):
        try:
            yield
        finally:
            # SGLang keeps position tables for the next model, and these have no contents.
            factory._ROPE_DICT.clear()


def build(folder, **options):
    """Inside `as_rank`."""
    config = ModelConfig(str(folder), dtype="bfloat16", **options)
    with torch.device("meta"):
        return loader._initialize_model(config, LoadConfig()), config


def loaded_heads(model):
    """By the number in each layer's name: the heads that its weight loader takes, and the total."""
    found = {}
    for name, module in model.named_modules():
        numbers = [int(word) for word in name.split(".") if word.isdigit()]
        encoder = any(word in name for word in ("vis", "audio", "encoder"))
        if isinstance(module, QKVParallelLinear) and numbers and not encoder:
            total = module.total_num_kv_heads
            keys = torch.arange(total).repeat_interleave(module.head_size)[:, None].float()
            taken = torch.nn.Parameter(torch.full((len(module.weight), 1), -1.0), False)
            taken.output_dim = 0
            module.weight_loader(taken, keys, "k")
            found[numbers[0]] = taken[taken >= 0].int().unique_consecutive().tolist(), total
    return found
