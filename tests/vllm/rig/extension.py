"""Methods added to vLLM's workers by ``--worker-extension-cls``, called by ``/collective_rpc``."""

import hashlib
import time
from pathlib import Path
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

    def obey(self, path: str) -> None:
        """From now on, no token is computed at or past the position that the file holds, if any."""

        def wait(_: Any, args: Any, kwargs: Any) -> None:
            last = int(kwargs["positions"].max())
            while (limit := Path(path).read_text()) and last >= int(limit):
                time.sleep(0.01)

        self.model_runner.model.register_forward_pre_hook(wait, with_kwargs=True)

    def dawdle(self, seconds: str) -> None:
        """From now on, each forward pass takes this much longer."""
        if not hasattr(self, "delay"):
            self.model_runner.model.register_forward_pre_hook(lambda *_: time.sleep(self.delay))
        self.delay = float(seconds)

    def scheduling(self) -> list[object]:
        scheduler = self.vllm_config.scheduler_config.get_scheduler_cls().__name__
        in_flight = self.vllm_config.max_concurrent_batches
        return [scheduler, in_flight, self.model_runner.use_async_scheduling]

    def list_pages(self, layer: str, folder: str) -> list[str]:
        """Each page's digest, also as a file: only one data-parallel rank's reply is returned."""
        import torch

        cache = self.vllm_config.compilation_config.static_forward_context[layer].kv_cache
        pages = [
            hashlib.sha256(page.flatten().view(torch.uint8).numpy()).hexdigest() for page in cache
        ]
        for page in pages:
            Path(folder, page).touch()
        return pages

    def warm_up(self) -> None:
        """vLLM for CPU skips this in eager mode, but pipeline stages get their buffers from it."""
        self.model_runner.profile_run()

    def load_as_a_trainer(self, folder: str) -> None:
        """Gives the model one tensor at a time, from memory."""
        from safetensors.torch import load_file
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import reload

        model = self.model_runner.get_model()
        with set_current_vllm_config(self.vllm_config):
            reload.initialize_layerwise_reload(model)
            for pair in load_file(Path(folder, "model.safetensors")).items():
                model.load_weights([pair])
            reload.finalize_layerwise_reload(model, self.vllm_config.model_config)

    def scale_norms(self, factor: str) -> None:
        """Writes straight to parameters, so that no tensor is seen."""
        for name, parameter in self.model_runner.get_model().named_parameters():
            if "input_layernorm" in name:
                parameter.data.mul_(float(factor))
