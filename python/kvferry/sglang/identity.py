"""The settings that decide an engine's pages. None depends on its role or its parallelism."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention

from kvferry.client import checkpoint
from kvferry.identity import code_fields, fields_of, rotary_fields
from kvferry.sglang.loaded import Model

#: The server's arguments that change a page, and do not show in the model's configuration.
FLAGS = (
    # What is computed.
    "dllm_algorithm",
    "enable_flashindexer",
    "enable_mis",
    "forward_hooks",
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
    "kt_max_deferred_experts_per_token",
    "training_free_loop",
    "uocr_doc_page_window",
    "uocr_doc_split",
    "uocr_max_page_tokens",
    # How weights and indexers are quantized, and adapters applied.
    "enable_dsa_fp4_indexer",
    "enable_fp4_indexer",
    "experts_shared_outer_loras",
    "modelopt_quant",
    # How media are prepared.
    "enable_precise_embedding_interpolation",
    "image_processor_backend",
    "mm_process_config",
)
DRAFTER_FLAGS = ("speculative_draft_sink_size", "speculative_draft_window_size")
# SGLang copies its own limit into the configuration, and whether this engine runs the encoder.
_COPIED_IN = ("context_len", "encoder_only", "language_only", "language_model_only")
# These choose where something runs.
_PLACES = ("use_fallback_kernel", "video_preprocessing_device")

Gather = Callable[[Any], list[Any]]


def settings_of(
    model: Model, options: Mapping[str, Any], gather: Gather, is_drafter: bool = False
) -> list[tuple[str, str]]:
    """``gather`` gives each tensor-parallel rank's value."""
    ignored = _COPIED_IN + _PLACES
    fields = list(model.config.items())
    if is_drafter:
        # A drafter's is raised to --context-length. The position tables show where that matters.
        fields = [one for one in fields if not one[0].endswith("max_position_embeddings")]
    built, config = model.runner.model, model.runner.model_config
    flags = {name: options.get(name) for name in (DRAFTER_FLAGS if is_drafter else FLAGS)}
    flags |= {"dtype": config.dtype, "quantization": config.quantization}
    if (experts := options.get("kt_weight_path")) and not is_drafter:
        # These experts are read from a folder of their own, past the model's loader.
        flags["kt_weight_path"] = checkpoint.name_of(checkpoint.read_folder(experts))
        flags |= {name: options[name] for name in ("kt_method", "kt_num_gpu_experts")}
    for name, value in flags.items():
        fields += fields_of(value or None, f"--{name.replace('_', '-')}")
    fields += code_fields(built)
    fields += rotary_fields(built)
    if options["quantization_param_path"]:
        fields += _scales(built, gather)
    prefix = "drafter." if is_drafter else ""
    return [(prefix + n, value) for n, value in fields if n.rpartition(".")[2] not in ignored]


def _scales(model: Any, gather: Gather) -> Iterator[tuple[str, str]]:
    """As they were set, since SGLang passes over a file that does not suit the engine.

    The file has a scale for each rank. Those in a checkpoint are among its tensors.
    """
    own = {
        one.layer_id: [1.0 if s is None else float(s) for s in (one.k_scale, one.v_scale)]
        for one in model.modules()
        if isinstance(one, RadixAttention)
    }
    ranks = gather(own)
    for layer, scales in own.items():
        each = [rank[layer] for rank in ranks]
        if (value := scales if each == [scales] * len(each) else each) != [1, 1]:
            yield from fields_of(value, f"kv_scales.{layer}")
