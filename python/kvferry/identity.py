"""An engine's identity: the name of its weights, and the settings that decide its pages.

Each worker gives its part. All then work out the same identity from all the parts, since a pipeline
stage has only some of the layers, and ranks may have been given different tensors.
"""

from __future__ import annotations

import hashlib
import inspect
import json
import math
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kvferry.client import checkpoint

if TYPE_CHECKING:
    from kvferry.weights import Reading

#: Fields and their values. A field may come more than once, as from each layer that has it.
Fields = Iterable[tuple[str, str]]

TARGET, DRAFTER = "target", "drafter"

#: The fields of a model's configuration that touch no page. Every other one counts.
IGNORED = frozenset(
    {
        # Where it came from.
        "_name_or_path",
        "name_or_path",
        "_commit_hash",
        "transformers_version",
        # What the checkpoint was saved in. The type that the engine computes in is a setting.
        "dtype",
        "torch_dtype",
        # What only Transformers' own forward pass reads.
        "_attn_implementation",
        "_attn_implementation_autoset",
        "_attn_implementation_internal",
        "output_attentions",
        "output_hidden_states",
        "return_dict",
        "use_cache",
        "id2label",
        "label2id",
        # An engine's own limit, which some models copy in. What follows from it is a setting.
        "max_model_len",
        # Where media are prepared.
        "device",
    }
)
# These are a choice of kernel, a rank's share, or the length of a table whose rows stay the same.
_ROTARY_IGNORED = frozenset(
    {
        "training",
        "use_flashinfer",
        "use_aiter",
        "num_key_value_heads",
        "cache_max_position_num",
        "max_seq_len_cached",
    }
)
# An engine that is given no media builds no encoder.
_ENCODERS = ("visual", "vision", "audio")

# The sidecar's bounds. Past them, and for a table as wide as one for each layer, a digest serves.
_MAX_FIELDS, _MAX_BYTES, _MAX_WIDTH = 4096, 256, 512


@dataclass(frozen=True)
class Identity:
    """The arguments of `kvferry.attach` and `Rank.rename`."""

    model: str
    settings: dict[str, str]
    #: Whether some weights have no name, so that no other engine can match.
    is_alone: bool = False

    def text(self) -> str:
        """Equal in any two engines with this identity, for keys in their own caches."""
        return repr((self.model, sorted(self.settings.items())))


@dataclass(frozen=True)
class Part:
    """What one worker knows."""

    #: Of `TARGET`, and of `DRAFTER` on a worker that has one.
    weights: Mapping[str, Reading]
    settings: Sequence[tuple[str, str]]
    #: Stands for whatever has no name.
    nonce: str = field(default_factory=lambda: secrets.token_hex(8))


class Naming:
    """Each worker has one, and gives it the same parts in the same order."""

    def __init__(self, model: str | None = None, made_up: str | None = None) -> None:
        """``model`` is the user's name for the weights that the engine starts with.

        ``made_up`` names weights that the engine makes from a fixed seed, in place of loading any.
        """
        self._model, self._unseen_as = model, model or made_up
        self._nonce: str | None = None
        self._edits = 0
        self._version: str | None = None
        #: What stands for the edits: a version that was set after the last of them, or a nonce.
        self._edited_as: str | None = None
        self._edit_nonce = ""

    def identity(self, parts: Sequence[Part], version: str | None = None) -> Identity:
        """``version`` is the engine's weight version. The first call gives the one at its start.

        A new version names the edits that were made before it was set.
        """
        edits = sum(one.edits for part in parts for one in part.weights.values())
        if self._nonce is None:
            self._nonce, self._version = parts[0].nonce, version
        if edits != self._edits:
            self._edits, self._edited_as, self._edit_nonce = edits, None, parts[0].nonce
        if version != self._version:
            # Weights keep their first version, since the next may be set ahead of its weights.
            self._version, self._edited_as = version, self._edited_as or version
        values: dict[str, set[str]] = {}
        for name, value in (one for part in parts for one in part.settings):
            values.setdefault(name, set()).add(value)
        settings = {name: " and ".join(sorted(found)) for name, found in values.items()}
        model, is_alone = self._name(parts, TARGET)
        if any(DRAFTER in part.weights for part in parts):
            settings["drafter.weights"], drafter_is_alone = self._name(parts, DRAFTER)
            is_alone |= drafter_is_alone
        return Identity(model, _bounded(settings), is_alone)

    def _name(self, parts: Sequence[Part], role: str) -> tuple[str, bool]:
        readings = [part.weights[role] for part in parts if role in part.weights]
        if self._model and role == TARGET and all(one.as_started for one in readings):
            return self._model, False
        tensors = [one.tensors for one in readings]
        name = tensors[0] if len(set(tensors)) == 1 else f"shards {_digest(repr(tensors))}"
        is_alone = False
        if any(one.unseen for one in readings):
            is_alone = self._unseen_as is None
            start = self._unseen_as or f"unseen weights {self._nonce}"
            name = start if all(one.as_started for one in readings) else f"{start} with {name}"
        if any(one.edited for one in readings):
            is_alone |= self._edited_as is None
            version = self._edited_as and f"to version {_short(self._edited_as)}"
            name += f", edited {version or self._edit_nonce}"
        return name if len(name.encode()) <= 2 * _MAX_BYTES else _short(name), is_alone


def fields_of(value: object, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Flattens a configuration. A field that is None counts as missing."""
    value = _plain(value)
    if isinstance(value, dict) and len(value) <= _MAX_WIDTH:
        for name, inner in value.items():
            yield from fields_of(inner, f"{prefix}.{name}" if prefix else name)
    elif value is not None:
        yield prefix, json.dumps(value, sort_keys=True)


def rotary_fields(model: Any) -> Iterator[tuple[str, str]]:
    """What a PyTorch model's position tables were made from, as the engine has worked it out.

    The tables themselves differ in their last bits from one device to another.
    """
    for path, module in model.named_modules():
        kind = type(module).__name__
        if "RotaryEmbedding" not in kind or any(one in path for one in _ENCODERS):
            continue
        yield "rotary_embedding", kind
        ignored = _ROTARY_IGNORED
        if getattr(module, "scaling_factor", None) is None:
            ignored |= {"max_position_embeddings"}
        for name, value in vars(module).items():
            if not name.startswith("_") and name not in ignored and _is_numbers(value):
                yield from fields_of(value, f"rotary_embedding.{name}")
        yield from _frequencies(module)


def _frequencies(rotary: Any) -> Iterator[tuple[str, str]]:
    """An engine may overwrite a Transformers module's, as for LongRoPE, with no other sign."""
    if any(kind in str(getattr(rotary, "rope_type", "")) for kind in ("dynamic", "longrope")):
        # These change with each batch. Their kind is a field already.
        return
    for name, buffer in rotary.named_buffers(recurse=False):
        if name.endswith("inv_freq") and not buffer.is_meta:
            # Coarse enough to be the same on any device.
            total = sum(math.log2(one) for one in buffer.flatten().tolist() if one > 0)
            yield f"rotary_embedding.log2_{name}", f"{total:.2f}"


def code_fields(model: Any) -> Iterator[tuple[str, str]]:
    """The class that the engine has chosen, and any code that came with the checkpoint."""
    yield "implementation", type(model).__name__
    for kind in {type(module) for module in model.modules()}:
        if kind.__module__.startswith("transformers_modules."):
            file = inspect.getfile(kind)
            yield f"code.{os.path.basename(file)}", checkpoint.read_whole(file).hex()[:32]


def _is_numbers(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, int | float | str) for item in items)


def _plain(value: Any) -> object:
    """As JSON has it, and equal in any two processes where the values are equal."""
    if hasattr(value, "to_dict") and not isinstance(value, type):
        value = value.to_dict()
    if isinstance(value, Mapping):
        items = ((str(name), one) for name, one in value.items() if name not in IGNORED)
        return {name: _plain(one) for name, one in items if one is not None}
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if value is None or isinstance(value, int | float | str):
        return value
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if hasattr(value, "__dataclass_fields__") and not isinstance(value, type):
        return _plain(vars(value))
    # The default text of an object has its address.
    return str(value).partition(" at 0x")[0].removeprefix("torch.")


def _bounded(settings: dict[str, str]) -> dict[str, str]:
    fields = sorted((_short(name), _short(value)) for name, value in settings.items())
    if len(fields) > _MAX_FIELDS:
        fields[_MAX_FIELDS - 1 :] = [("the other fields", _digest(repr(fields[_MAX_FIELDS - 1 :])))]
    return dict(fields)


def _short(text: str) -> str:
    encoded = text.encode(errors="backslashreplace")
    if len(encoded) <= _MAX_BYTES:
        return encoded.decode()
    return f"{encoded[:160].decode(errors='ignore')}... {_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
