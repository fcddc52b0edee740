"""A worker extension under which vLLM ends a chunk wherever it wants a Mamba2 state.

It would otherwise take the state from inside a chunk, which its kernels for CPUs cannot.
"""

from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

if hasattr(MambaBase, "get_cache_checkpoint_alignment"):
    MambaMixer2.get_cache_checkpoint_alignment = lambda self: None
else:
    MambaMixer2.get_kv_cache_spec = MambaBase.get_kv_cache_spec


class Extension:
    pass
