"""Starts SGLang with a stand-in for the forward pass, for models whose kernels need a GPU.

The model is built, and the scheduler, the allocators and the pools are SGLang's. A pass checks
every place that attention would read, and then fills those that it would write. A prompt is one
token many times over, which seeds its contents and is the answer, unless something is wrong.
"""

import sys
import zlib
from typing import NamedTuple

import page_hashes
import torch
from sglang.srt.arg_groups import mamba_hook
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from sglang.srt.model_executor.model_runner_components import attention_backend_setup
from sglang.srt.model_executor.runner.eager_runner import EagerRunner
from sglang.srt.runtime_context import get_parallel

WRONG = 0
_ALL = 1 << 30


class Place(NamedTuple):
    """One cache of one request."""

    name: str
    #: As ``[row, head, bytes]``, or with ``[page, row]`` in front.
    rows: torch.Tensor
    #: From positions to their rows.
    index: object
    #: How many of the last positions are read, and how many of them make one row.
    reach: int = _ALL
    ratio: int = 1
    first_head: int = 0
    #: Each head of a state is all one byte, so that it is the same however ranks share it.
    is_state: bool = False


def _rows(buffer, heads=1):
    return buffer.view(torch.uint8).view(len(buffer), heads, -1)


def _keys_and_values(pool, layer, slots):
    for name, buffer in zip("kv", pool.get_kv_buffer(layer), strict=True):
        heads = buffer.shape[1]
        first = get_parallel().attn_tp_rank * heads
        yield Place(f"{name} {layer}", _rows(buffer, heads), slots.__getitem__, first_head=first)


def _latents(runner, row, slots, tokens):
    pool = runner.token_to_kv_pool
    for layer in range(pool.start_layer, pool.end_layer):
        yield Place(f"latent {layer}", _rows(pool.get_key_buffer(layer)), slots.__getitem__)


def _minimax(runner, row, slots, tokens):
    pool = runner.token_to_kv_pool
    for layer in range(pool.start_layer, pool.end_layer):
        yield from _keys_and_values(pool, layer, slots)
    for layer in pool.sparse_layer_id_mapping:
        yield Place(f"index {layer}", _rows(pool.get_index_k_buffer(layer)), slots.__getitem__)


def _qwen(runner, row, slots, tokens):
    pool, requests = runner.token_to_kv_pool, runner.req_to_token_pool
    ratio, ring = pool.qsa_compress_ratio, pool.qsa_ring_size

    def pending(name, buffer):
        return Place(name, _rows(buffer), lambda at: row * ring + at % ring, tokens % ratio)

    yield pending("positions", pool.qsa_rope_position_buffer)
    for layer in pool.full_attention_layer_id_mapping:
        yield from _keys_and_values(pool, layer, slots)
        keys = _rows(pool.get_qsa_compressed_k_buffer(layer))
        yield Place(f"index {layer}", keys, lambda at: slots[at] // ratio, ratio=ratio)
        yield pending(f"pending {layer}", pool.get_qsa_key_state_buffer(layer))
    states = {"history": requests.ngram_pool.context}
    for layer, at in requests.short_conv_pool.layer_map.items():
        states[f"short conv {layer}"] = requests.short_conv_pool.conv_state[at]
    cache = requests.mamba_pool.mamba_cache
    for layer, at in requests.mamba_map.items():
        states |= {f"conv {layer}": cache.conv[0][at], f"temporal {layer}": cache.temporal[at]}
    for name, state in states.items():
        if state is not None:
            yield _state(name, _rows(state), requests, row)


def _mamba(runner, row, slots, tokens):
    """Each channel and head has its own contents, so that none can pass for another."""
    pool, requests = runner.token_to_kv_pool, runner.req_to_token_pool
    for layer in pool.full_attention_layer_id_mapping:
        yield from _keys_and_values(pool, layer, slots)
    mixer = next(one for one in runner.model.modules() if hasattr(one, "groups_ssm_state_size"))
    sizes = (mixer.intermediate_size, *[mixer.groups_ssm_state_size] * 2)
    cache = requests.mamba_pool.mamba_cache
    for layer, at in requests.mamba_map.items():
        sections = cache.conv[0][at].split([size // mixer.tp_size for size in sizes], 1)
        for name, state in zip("xBCh", (*sections, cache.temporal[at].flatten(2)), strict=True):
            first = mixer.tp_rank * state.shape[1]
            yield _state(f"{name} {layer}", state.view(torch.uint8), requests, row, first)


def _state(name, rows, requests, row, first_head=0):
    slot = requests.req_index_to_mamba_index_mapping[row].long()
    return Place(name, rows, lambda at: slot.expand(len(at)), 1, 1, first_head, is_state=True)


def _deepseek(runner, row, slots, tokens):
    pool = runner.token_to_kv_pool
    windows = pool.translate_loc_from_full_to_swa(slots).long()

    def paged(name, buffer, slots, ratio=1, reach=_ALL):
        cells = pool.page_size // ratio
        pages = buffer.view(torch.uint8).view(len(buffer), -1)
        rows = pages[:, : pages.shape[1] // cells * cells].unflatten(1, (cells, 1, -1))
        slots = slots // ratio
        return Place(name, rows, lambda at: (slots[at] // cells, slots[at] % cells), reach, ratio)

    def pending(name, state):
        def index(at):
            if state.ratio == 4:
                return state.translate_from_swa_loc_to_state_loc(windows[at])
            return state.translate_from_req_position_to_state_loc(torch.tensor(row), at)

        # At the ratio 4, a cell also takes in the tokens of the one before.
        reach = tokens % state.ratio + (4 if state.ratio == 4 else 0)
        return Place(name, _rows(state.kv_score_buffer.kv_score), index, reach)

    for layer in pool.stage_layer_ids:
        ratio = pool.compression_ratios[layer]
        yield paged(f"window {layer}", pool.get_swa_raw_buffer(layer), windows, reach=128)
        if ratio:
            yield paged(f"compressed {layer}", pool.get_extra_key_buffer(layer), slots, ratio)
            yield pending(f"pending {layer}", pool.compress_state_pools[layer])
        if ratio == 4:
            yield paged(f"index {layer}", pool.get_index_k_with_scale_buffer(layer), slots, ratio)
            yield pending(f"index pending {layer}", pool.indexer_compress_state_pools[layer])


_PLACES = {
    "MLATokenToKVPool": _latents,
    "MiniMaxSparseKVPool": _minimax,
    "HybridLinearKVPool": _mamba,
    "QSATokenToKVPool": _qwen,
    "DeepSeekV4TokenToKVPool": _deepseek,
}


def _contents(place, seed, first, end):
    """The rows of these positions, and what belongs in them."""
    at = torch.arange(max(0, first), end)
    at = at[(at + 1) % place.ratio == 0]
    heads, width = place.rows.shape[-2:]
    mixed = (at[:, None] * 31 + place.first_head + torch.arange(heads)) * 2654435761
    mixed = (mixed + zlib.crc32(f"{seed} {place.name}".encode())) % 1000003
    steps = torch.ones(width, dtype=torch.long) if place.is_state else torch.arange(1, width + 1)
    return place.index(at), (mixed[..., None] * steps % 251).to(torch.uint8)


def _step(runner, row, seed, start, end, snapshot):
    slots = runner.req_to_token_pool.req_to_token[row, :end].long()
    answer = seed
    for place in _PLACES[type(runner.token_to_kv_pool).__name__](runner, row, slots, start):
        index, right = _contents(place, seed, start - place.reach, start)
        if not torch.equal(place.rows[index], right):
            print(f"wrong: {place.name}, with {start} tokens", flush=True)
            answer = WRONG
        index, new = _contents(place, seed, end - 1 if place.is_state else start, end)
        place.rows[index] = new
        if place.is_state and snapshot:
            slot, tokens = snapshot
            place.rows[slot] = _contents(place, seed, tokens - 1, tokens)[1][0]
    return answer


def _snapshots(batch):
    """By request: the slot in which the radix cache wants a state, and that state's tokens."""
    if batch.mamba_track_mask is None:
        return {}
    tokens = batch.seq_lens
    if not batch.forward_mode.is_decode():
        tokens = batch.extend_prefix_lens + batch.mamba_track_aligned_lens()
    wanted = batch.mamba_track_mask.nonzero().flatten().tolist()
    return {n: (int(batch.mamba_track_indices[n]), int(tokens[n])) for n in wanted}


def _execute(self, batch, *_, **__):
    runner, ends = self.model_runner, batch.seq_lens.tolist()
    counts = [1] * len(ends) if batch.forward_mode.is_decode() else batch.extend_seq_lens.tolist()
    logits = torch.zeros(len(ends), runner.model_config.vocab_size)
    requests = zip(
        batch.req_pool_indices.tolist(), batch.input_ids.split(counts), ends, strict=True
    )
    snapshots = _snapshots(batch)
    for n, (row, new, end) in enumerate(requests):
        logits[n, _step(runner, row, int(new[0]), end - len(new), end, snapshots.get(n))] = 100
    if not runner.pp_group.is_last_rank:
        return PPProxyTensors({"hidden_states": logits})
    return LogitsProcessorOutput(next_token_logits=logits)


# Qwen's module looks these up as it is imported.
for kernel in (
    "fused_sigmoid_mul",
    "fused_qk_gemma_rmsnorm",
    "fused_qk_gemma_rmsnorm_with_gate",
    "fused_qkvzba_split_reshape_cat_contiguous",
):
    setattr(torch.ops.sgl_kernel, f"{kernel}_cpu", None)
# DeepSeek V4's cache is in FP8, which SGLang allows on a CPU only with AMX's kernels.
kv_cache_configurator.cpu_has_amx_support = lambda: True
kv_cache_configurator.attention_backends = lambda: ("intel_amx", "intel_amx")
# As on a GPU, states are then cached in whole pages.
mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
torch.Tensor.pin_memory = lambda tensor: tensor
page_hashes.install()
EagerRunner.execute = _execute
attention_backend_setup._build_resolved_backend = lambda model_runner, **_: TorchNativeAttnBackend(
    model_runner
)

if __name__ == "__main__":
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    run_server(prepare_server_args(sys.argv[1:]))
