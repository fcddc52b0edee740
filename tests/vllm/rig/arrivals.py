"""What a rank really holds: which rows of a numbered checkpoint its own loaders give it.

It shares nothing with the connector's way of reading a layer. Each checkpoint tensor is one column
wide, and holds the numbers of its rows.
"""

import torch
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

# Projections by name. For each: which of its sections are cached, and the name of each in a
# checkpoint that keeps them apart.
_KV = {1: "k_proj", 2: "v_proj"}
_HEADS = {
    "qkv_proj": _KV,
    "qkv_gate_proj": _KV,
    "qkvg_proj": _KV,
    "qkvr": {1: "wk_dv", 2: "wv_dv"},
    "gqkv_proj": {2: "k_proj", 3: "v_proj"},
    "qk_proj": {1: "k_proj"},
    "qkg_proj": {1: "k_proj"},
    "k_proj": {0: "k_proj"},
    "query_key_value": {0: "query_key_value"},
    "kv_b_proj": {0: "kv_b_proj"},
}
_LATENTS = {
    "wk_weights_proj": {0: "wk"},
    "index_qk_proj": {0: "index_qk_proj"},
    "fused_wkv_wgate": {0: "wkv"},
    "fused_wqa_wkv": {1: "wkv"},
    "fused_qkv_a_proj": {1: "kv_a_proj_with_mqa"},
    "kv_a_proj_with_mqa": {0: "kv_a_proj_with_mqa"},
}


class Checkpoint:
    """Takes its shapes from the first rank that it is given to, which must be of TP 1."""

    def __init__(self):
        self._tensors = {}

    def heads(self, rank, name):
        """The rows of each projection whose output an attention cache keeps."""
        root, path = _locate(rank, name)
        latent = "MLA" in type(rank.specs[name]).__name__ or rank.specs[name].head_size_v == 0
        if type(rank.layers[name]).__name__ == "InklingConvState":
            # It keeps the last few K and V of the attention beside it.
            latent, path = False, path.rpartition(".")[0] + ".attn"
        if type(root.get_submodule(path.rpartition(".")[0])).__name__ == "ZayaAttention":
            return self.state(rank, name.removesuffix("attn") + "qkv_proj")[:1]
        while path:
            for child, linear in root.get_submodule(path).named_children():
                sections = (_LATENTS if latent else _HEADS).get(child)
                if isinstance(linear, QKVParallelLinear):
                    sections = {4: "index_k_proj"} if latent else _KV
                if sections:
                    return self._sections(root, path, child, sections)
            path = path.rpartition(".")[0]
        raise AssertionError(f"the test knows no projection that feeds {name}")

    def _sections(self, root, path, child, sections):
        linear = root.get_submodule(f"{path}.{child}")
        sizes = getattr(linear, "output_partition_sizes", [linear.weight.shape[0]])
        if len(sizes) == 1:
            sections = {0: child}
        apart = {f"{path}.{name}.weight": sizes[at] for at, name in sections.items()}
        rows = self._load(root, f"{path}.{child}.weight", apart, (1,))
        rows = rows[: sum(sizes)].split(sizes)
        return [rows[at] for at in sections]

    def state(self, rank, name):
        """The rows behind each channel of a convolution, and behind the recurrent state."""
        root, path = _locate(rank, name)
        layer, apart = rank.layers[name], [f"{path}.{part}_conv1d.weight" for part in "qkv"]
        if type(layer).__name__ == "ZayaCCA":
            # It computes the K and V of its layer too, from every one of these.
            weights = [f"{path}.{one}.weight" for one, _ in layer.named_children() if "proj" in one]
            return torch.cat([self._load(root, one, {}, (1,)) for one in weights]), None
        if hasattr(layer, "conv1d"):
            channels, *rest = layer.conv1d.weight.shape
            keys = getattr(layer, "key_dim", channels // 3)
            sizes = dict(zip(apart, (keys, keys, max(0, channels - 2 * keys)), strict=True))
            conv = self._load(root, f"{path}.conv1d.weight", sizes, rest)
        else:
            conv = torch.cat([self._load(root, one, {}, (1, 1)) for one in apart])
        # Each head of the recurrent state has its own step size, or in Mamba1 its own skip weight.
        own = "dt_bias" if hasattr(layer, "dt_bias") else "D"
        return conv, self._load(root, f"{path}.{own}", {}, ())

    def _load(self, root, name, apart, rest):
        """Offers the parameter's tensor in the first form that the model takes."""
        path, _, leaf = name.rpartition(".")
        module, old = root.get_submodule(path), root.get_parameter(name)
        param = torch.Tensor._make_subclass(type(old), torch.zeros(len(old), *rest))
        param.__dict__.update(old.__dict__)
        module._parameters[leaf] = param

        def numbered(rows, first=1):
            numbers = torch.arange(first, first + rows, dtype=torch.float32)
            return numbers.view(-1, *(1 for _ in rest)).expand(-1, *rest).contiguous()

        def by_model(tensors):
            return lambda root, _: root.load_weights(iter(tensors))

        def by_shard(_, param):
            for shard, (_, tensor) in enumerate(parts):
                param.weight_loader(param, tensor, shard)

        def by_parameter(_, param):
            getattr(param, "weight_loader", default_weight_loader)(param, whole)

        whole = numbered(len(old))
        parts = [
            (one, numbered(rows, 1 + (n << 20))) for n, (one, rows) in enumerate(apart.items())
        ]
        key, forms = tuple(apart) or name, [by_model(parts), by_parameter, by_shard]
        # These are fused only at some TP sizes, so no checkpoint has them.
        if not path.endswith(("qkv_gate_proj", "qkvg_proj")):
            forms.insert(0, by_model([(name, whole)]))
        if key in self._tensors:
            self._tensors[key](root, param)
        else:
            # Where a checkpoint's names are not the modules', the parameter's own loader is used.
            for load in forms:
                try:
                    load(root, param)
                except Exception:
                    if load is by_shard:
                        raise
                    param.data.zero_()
                if param.data.any():
                    self._tensors[key] = load
                    break
        return param.data.reshape(len(old), -1)[:, 0]


def _locate(rank, name):
    layer = rank.layers[name]
    return next(
        (root, path) for root in rank.models for path, one in root.named_modules() if one is layer
    )
