"""A stepped engine with the caches of a real model, as vLLM itself groups and lays them out.

The model is built without weights, as for a GPU. A pass checks every cell that attention would
read, and then fills those that it would write. A cell's bytes depend on its layer and on all the
tokens up to it. Nothing here asks the connector what a cache is.
"""

import itertools
import zlib
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.platforms.interface import Platform
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import WorkerBase

from rig.families import config_of, families
from rig.ranks import configure, rank_of, simulation
from rig.stepped import NEWEST, Stepped, answer

MEMORY = 256 << 20
# Qwen's sparse attention asks this as it is built. vLLM 0.32 would then import the kernel.
_HAS_KERNEL = "vllm.v1.attention.backends.fa_utils.is_flash_attn_varlen_func_available"
_READ = ("get_attn_backend", "kv_cache_dtype")


def _plan(config):
    """The scheduler's layout and the worker's, from the engine's own start."""
    Platform.update_block_size_for_backend.__func__(type(current_platform), config)
    core, worker = MagicMock(), MagicMock(vllm_config=config)
    executor = core.model_executor
    executor.get_kv_cache_specs = lambda: [attn_utils.get_kv_cache_spec(config)]
    executor.get_kv_cache_layer_configs = lambda: [attn_utils.get_kv_cache_layer_configs(config)]
    executor.get_supported_kv_cache_layouts = lambda: [
        WorkerBase.get_supported_kv_cache_layouts(worker)
    ]
    executor.determine_available_memory = lambda: [MEMORY]
    config.cache_config.enable_extensible_kv_cache = False
    layout = EngineCore._initialize_kv_caches(core, config)
    return layout, executor.initialize_from_config.call_args.args[0][0]


def _contents(name, cache, digests):
    """What belongs in cells whose prefixes have these digests, as ``[cell, head, byte]``."""
    heads, width = cache.shape[1], cache.shape[3]
    mixed = (torch.tensor(digests, dtype=torch.long) ^ zlib.crc32(name.encode())) % 1000003
    row = (mixed[:, None] * torch.arange(1, 252) // 7 % 251).to(torch.uint8)
    return row.repeat(1, -(-heads * width // 251))[:, : heads * width].unflatten(1, (heads, width))


class Planned(Stepped):
    def __init__(self, model, transfer, family, settings=None, chunk=700, **flags):
        flags |= {"max_model_len": 4096, "max_num_batched_tokens": chunk, "max_num_seqs": 4}
        flags |= {"enable_prefix_caching": True, "async_scheduling": True}
        with simulation() as folder, patch(_HAS_KERNEL, lambda: NEWEST):
            shipped = config_of(family, families()[family], 4, **settings or {})
            transfer = KVTransferConfig(**transfer)
            config = configure(folder, shipped, kv_transfer_config=transfer, **flags)
            with rank_of(config), set_current_vllm_config(config):
                layout, workers_layout = _plan(config)
                order = config.cache_config.get_resolved_kv_cache_layout()
                self.caches = allocate_kv_cache(workers_layout, torch.device("cpu"), order)
            # The connector would want to name the weights of real modules.
            layers = config.compilation_config.static_forward_context
            for name, layer in layers.items():
                layers[name] = SimpleNamespace(**{key: getattr(layer, key, "") for key in _READ})
            # The scheduler would want a tokenizer for the model's media.
            config.model_config.multimodal_config = None
            self.block, hashed = resolve_kv_cache_block_sizes(layout, config)
            self._start(model, config, layout, workers_layout, self.block, hashed)
        self._groups = [group.layer_names for group in workers_layout.kv_cache_groups]
        self._cached_groups = layout.prefix_cacheable_group_ids
        self._bytes = {name: cache.view(torch.uint8) for name, cache in self.caches.items()}
        self._managers = self.scheduler.kv_cache_manager.coordinator.single_type_managers
        #: By request: its tokens that have been through a pass, and each group's running state.
        self._done, self._states, self._step = {}, {}, None

    def _check_lent(self, *_, **__):
        """The cells tell whether a shared block was overwritten."""

    def _forward_all(self, step):
        for cache in self._bytes.values():
            cache[step.new_block_ids_to_zero or []] = 0
        for source, target in step.kv_cache_block_copies or ():
            for cache in self._bytes.values():
                cache[target] = cache[source]
        new = {one.req_id for one in step.scheduled_new_reqs}
        for name in new.union(getattr(step.scheduled_cached_reqs, "resumed_req_ids", ())):
            computed = self.scheduler.requests[name].num_computed_tokens
            self._done[name], self._states[name] = computed - step.num_scheduled_tokens[name], {}
        self._step, drafts = step, step.scheduled_spec_decode_tokens
        return [
            self._forward(name, count, len(drafts.get(name, ())))
            for name, count in step.num_scheduled_tokens.items()
        ]

    def _forward(self, name, count, drafts):
        """Of the drafts, the first few are right."""
        request, start = self.scheduler.requests[name], self._done[name]
        prompt, end = list(request.prompt_token_ids), start + count
        sure = end - drafts
        self._done[name] = done = sure + start % (drafts + 1)
        self.computed[name] += len(range(start, min(end, len(prompt))))
        tokens = prompt + answer(prompt, done + 1 - len(prompt))
        seen = tokens[:done] + [0] * (end - done)
        digests = [*itertools.accumulate(seen, lambda last, one: (last * 31 + one) % 2**31)]
        tables = self.scheduler.kv_cache_manager.get_block_ids(name)
        for group, (manager, table) in enumerate(zip(self._managers, tables, strict=True)):
            if "Mamba" in type(manager).__name__:
                self._recur(name, group, table, digests, (start, sure, done))
                continue
            for layer in self._groups[group]:
                self._attend(request, layer, manager, torch.tensor(table), digests, start)
        return [] if end < len(prompt) else tokens[sure : done + 1]

    def _attend(self, request, layer, manager, table, digests, start):
        cache, size = self._bytes[layer], manager.block_size
        ratio, is_ring = size // cache.shape[2], "Circular" in type(manager).__name__

        def cells(first, end):
            at = torch.arange(max(0, first) // ratio, max(first, end) // ratio)
            blocks = table[at * 0 if is_ring else at * ratio // size]
            right = _contents(layer, cache, [digests[(n + 1) * ratio - 1] for n in at.tolist()])
            return (blocks, slice(None), at % cache.shape[2]), right

        # A ring holds the group of tokens that is still open.
        first = start // size * size if is_ring else 0
        if "Window" in type(manager).__name__:
            params = manager.manager_config.params if NEWEST else manager
            is_cached = manager.kv_cache_group_id in self._cached_groups
            first = max(start + 1 - params.sliding_window, 0 if is_cached else request.replay_start)
        if start <= request.num_prompt_tokens:
            index, right = cells(first, start)
            assert torch.equal(cache[index], right), f"{layer}, before token {start}"
        end = len(digests)
        index, new = cells(max(start, end - size) if is_ring else start, end)
        backed = index[0] != 0
        cache[index[0][backed], :, index[2][backed]] = new[backed]

    def _recur(self, name, group, table, digests, span):
        """As vLLM's runner does it: a state for each draft, and one where a block has ended."""
        manager, (start, sure, done) = self._managers[group], span
        size, states = manager.block_size, self._states[name]
        running = (len(digests) - 1) // size
        places = {running + n: sure + n for n in range(len(digests) - sure + 1)}
        if done // size * size >= sure:
            places[done // size - 1] = done // size * size
        blocks = {table[place]: tokens for place, tokens in places.items()}
        blocks |= self._checkpoint(name, manager, table, start, sure)
        for layer in self._groups[group]:
            cache = self._bytes[layer]
            state = partial(self._state, layer, digests)
            if start:
                block = states.get(group, table[(start - 1) // size])
                assert torch.equal(cache[block], state(start)), f"{layer}, after {start} tokens"
            for block, tokens in blocks.items():
                cache[block] = state(tokens)
        states[group] = next(block for block, tokens in blocks.items() if tokens == done)

    def _checkpoint(self, name, manager, table, start, end):
        """The block for a state from inside this chunk, with its tokens, if vLLM wants one."""
        if NEWEST:
            of_group = (self._step.mamba_prefill_checkpoints or {}).get(manager.kv_cache_group_id)
            offset, block = (of_group or {}).get(name, (0, 0))
            return {block: start + offset} if offset else {}
        tokens, place = manager._checkpoints.get(name, (0, 0))
        return {table[place]: tokens} if start < tokens < end else {}

    def _state(self, layer, digests, tokens):
        return _contents(layer, self._bytes[layer], [digests[tokens - 1]]).swapaxes(0, 1)
