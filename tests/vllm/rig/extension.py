"""Methods added to vLLM's workers by ``--worker-extension-cls``, called by ``/collective_rpc``."""

from typing import Any


class Extension:
    vllm_config: Any
    model_runner: Any

    def swap_two_heads(self, layer: str) -> None:
        """Damages the cache, to show that a comparison would notice."""
        import torch

        cache = self.vllm_config.compilation_config.static_forward_context[layer].kv_cache
        # A Mamba layer's last tensor is its recurrent state. Either way, heads come second.
        heads = cache[-1] if isinstance(cache, tuple) else cache
        with torch.inference_mode():
            heads[:, [0, 1]] = heads[:, [1, 0]]

    def warm_up(self) -> None:
        """vLLM for CPU skips this in eager mode, but pipeline stages get their buffers from it."""
        self.model_runner.profile_run()
