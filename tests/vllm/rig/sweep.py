"""Compares the connector's description of each model family with what its ranks really hold.

`python -m rig.sweep OUTPUT [FAMILY...]` writes each family's verdict and its cause to a JSON file.
"""

import json
import re
import sys
import traceback
from pathlib import Path

import kvferry
from rig.arrivals import Checkpoint
from rig.families import config_of, families
from rig.ranks import Wrong, configure, rank_of, simulation

ESTABLISHED, EQUAL_TP, REFUSED, NOT_BUILT = "established", "equal TP", "refused", "not built"
_NOT_IN_VLLM = re.compile(
    "not supported for now|not supported anymore|has no other way|position_ids not found"
)


def sweep(folder, kind, architecture, **flags):
    """A family's verdict and a note on it. Fails if any rank holds other than it is said to."""
    best = None
    for regrouped in (True, False):

        def of_depth(layers, regrouped=regrouped):
            return configure(folder, config_of(kind, architecture, layers, regrouped), **flags)

        try:
            verdict, sizes = check(of_depth)
        except kvferry.Error as error:
            return REFUSED, str(error)
        except Wrong:
            raise
        except Exception as error:
            if _NOT_IN_VLLM.search(str(error)):
                return "not run by vLLM", _cause(error)
            best = best or (NOT_BUILT, _cause(error))
            continue
        if 8 in sizes:
            return verdict, ""
        if not best or best[0] == NOT_BUILT:
            best = f"{verdict}, but not built at TP 8", ""
    return best


def _cause(error):
    where = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:230]
    return f"{type(error).__name__}: {text} ({Path(where.filename).name}:{where.lineno})"


def check(of_depth):
    """Gives the verdict, and the TP sizes at which vLLM could build the model."""
    checkpoint, held, forms = Checkpoint(), {}, {}
    with rank_of(of_depth(8)) as rank:
        layers = 1 + max(1, *(rank.describe(one)[0].layers[0].index for one in _unlike(rank)))
    config = of_depth(layers)
    for tp in (1, 2, 8):
        for tp_rank in range(tp):
            try:
                with rank_of(config, tp_rank, tp) as rank:
                    forms[tp] = _compare(rank, checkpoint, held)
            except (Wrong, kvferry.Error):
                raise
            except Exception:
                if tp_rank or tp == 1:
                    raise
                break
    if config.model_config._model_info.supports_pp:
        _check_stages(config)
    if len(forms) == 1:
        raise RuntimeError("vLLM builds it only at TP 1")
    same = all(form == forms[1] for form in forms.values())
    return ESTABLISHED if same else EQUAL_TP, list(forms)


def _unlike(rank):
    """One cache of each kind, which stands for the others."""
    kinds = {}
    for name, spec in rank.specs.items():
        sizes = getattr(spec, "head_size", 0), getattr(spec, "tokens_per_state", 0)
        kinds.setdefault((re.sub(r"\d+", "", name), type(spec), sizes), name)
    return kinds.values()


def _compare(rank, checkpoint, held):
    """Heads that a sidecar would take for the same must have come from the same rows.

    Gives all that must be equal for a load.
    """
    forms, shard = [], rank.shard
    try:
        for name in _unlike(rank):
            groups = sorted(_layers(rank, name), key=lambda pair: pair[1].cache)
            for (group, layer), rows in zip(
                groups, _rows(rank, name, groups, checkpoint), strict=True
            ):
                cell = sum(part.bytes for part in layer.parts)
                form = layer.index, layer.cache, group.format, group.packing, group.heads, cell
                forms.append(form)
                for head, ours in enumerate(rows, group.first_head):
                    assert held.setdefault((form, head), ours) == ours, f"head {head} of {name}"
    except kvferry.Error:
        raise
    except Exception as error:
        raise Wrong(f"rank {shard.tp_rank} of {shard.tp_size}: {_cause(error)}") from error
    return forms


def _layers(rank, name):
    return [(group, layer) for group in rank.describe(name) for layer in group.layers]


def _rows(rank, name, groups, checkpoint):
    """For each piece of a cache and each of its heads here, the checkpoint's rows behind it."""

    def by_head(group, *runs):
        assert all(rows.all() for rows in runs), f"the test's weights did not reach {name}"
        parts = [rows.view(group.local_heads, -1).tolist() for rows in runs]
        return list(zip(*parts, strict=True))

    spec, (group, _) = rank.specs[name], groups[0]
    if "only at TP" in group.format:
        # Nothing is claimed but that each rank of each size has heads of its own.
        return [[(rank.shard.tp_rank, rank.shard.tp_size)] * group.local_heads]
    if not hasattr(spec, "mamba_type"):
        return [by_head(group, *checkpoint.heads(rank, name))]
    conv, recurrent = checkpoint.state(rank, name)
    if len(groups) == 1:
        return [by_head(group, conv)]
    item, found = spec.dtypes[0].itemsize, []
    assert not rank.shard.channels_first
    for group, layer in groups[:-1]:
        start, width = layer.parts[0].offset // item, layer.parts[0].bytes // item
        found.append(by_head(group, conv[start : start + width * group.local_heads]))
    return [*found, by_head(groups[-1][0], recurrent)]


def names_by_stage(config, pp, drafter=None):
    """For each stage, the connector's name for each of its caches."""
    found = []
    for stage in range(pp):
        try:
            with rank_of(config, stage=stage, pp=pp, drafter=drafter) as rank:
                layers = [layer for name in rank.specs for _, layer in _layers(rank, name)]
        except kvferry.Error as error:
            assert "has no KV cache" in str(error)
            layers = []
        found.append(sorted((layer.index, layer.cache) for layer in layers))
    return found


def _check_stages(config):
    (whole,) = names_by_stage(config, 1)
    try:
        first, second = names_by_stage(config, 2)
    except Wrong:
        raise
    except Exception:
        # Some models that say they can be split cannot be at this layer.
        return
    if sorted(first + second) != whole or len(set(whole)) != len(whole):
        raise Wrong(f"two stages name their caches {first} and {second}, and one {whole}")


def main(output, *chosen):
    verdicts = {}
    with simulation() as folder:
        for kind, architecture in families().items():
            if not chosen or kind in chosen:
                try:
                    verdicts[kind] = sweep(folder, kind, architecture)
                except Wrong as error:
                    verdicts[kind] = "wrong", str(error)
                Path(output).write_text(json.dumps(verdicts, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
