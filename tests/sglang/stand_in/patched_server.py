"""Starts SGLang with torch's own attention able to read a window's pool, and to speculate.

SGLang's CPU backend for both needs AMX and its compiled kernels. LoRA runs too, with no pinned
memory. Each of an engine's processes imports this again, as its main module.
"""

import copy
import sys
from types import SimpleNamespace

import page_hashes
import torch
from sglang.kernels.ops.attention.fla.fused_norm_gate import FusedRMSNormGated
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.speculative.draft_utils import DraftBackendFactory
from torch.nn import functional


def _patch(forward):
    def patched(self, q, k, v, layer, batch, *args, **options):
        if batch.forward_mode.is_target_verify():
            batch, drafted = copy.copy(batch), batch.spec_info.draft_token_num
            batch.extend_prefix_lens = batch.seq_lens
            batch.extend_seq_lens = torch.full_like(batch.seq_lens, drafted)
            batch.seq_lens = batch.seq_lens + drafted
        pool = self.token_to_kv_pool
        if self.use_sliding_window_kv_pool and pool.layers_mapping[layer.layer_id][1]:
            # It writes to the window's slots, but would read from those of full attention.
            self, slots = copy.copy(self), self.req_to_token_pool.req_to_token
            self.req_to_token_pool = SimpleNamespace(
                req_to_token=pool.full_to_swa_index_mapping[slots]
            )
        return forward(self, q, k, v, layer, batch, *args, **options)

    return patched


def _gated_norm(self, x, gate):
    """SGLang has this only as a GPU kernel."""
    return functional.rms_norm(x, x.shape[-1:], self.weight, self.eps) * functional.silu(gate)


def _unpinned(make):
    return lambda *args, pin_memory=False, **options: make(*args, **options)


# SGLang's LoRA layers ask for pinned memory whatever the device.
torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
torch.Tensor.pin_memory = lambda self: self
page_hashes.install()
FusedRMSNormGated.forward = _gated_norm
TorchNativeAttnBackend.forward_extend = _patch(TorchNativeAttnBackend.forward_extend)
TorchNativeAttnBackend.forward_decode = _patch(TorchNativeAttnBackend.forward_decode)
DraftBackendFactory.create_draft_extend_backend = lambda self: TorchNativeAttnBackend(
    self.draft_model_runner
)

if __name__ == "__main__":
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    run_server(prepare_server_args(sys.argv[1:]))
