"""A worker extension under which vLLM ends a chunk wherever it wants a Mamba2 state.

vLLM 0.32 would take the state from inside a chunk, which its kernel for CPUs cannot.
"""

from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

import vllm

if vllm.__version__.startswith("0.32"):
    MambaMixer2.get_kv_cache_spec = MambaBase.get_kv_cache_spec


class Extension:
    pass
