"""Following a PyTorch model's weights, from the moment that it is built.

Tensors that pass through its ``load_weights`` are named as they pass. Any other change is an
*edit*, which has no name. It is found by summing the parameters before and after whatever might
have made it, and is undone by loading tensors into the same modules.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from kvferry.client import checkpoint
from kvferry.client.checkpoint import Digests


@dataclass(frozen=True)
class Reading:
    """What one worker knows of one model's weights."""

    #: Names the latest tensor of each name that has been loaded.
    tensors: str
    #: Whether they are the weights that it started with.
    as_started: bool
    #: Whether some have been there since the start, and were never seen.
    unseen: bool
    #: Whether some have been edited, and not loaded again since.
    edited: bool
    #: How often that has happened.
    edits: int


@dataclass
class _Load:
    """One call of ``load_weights``."""

    passed: Digests = field(default_factory=dict)
    #: Of the files that the loader says it reads. A rank may be given only some of their tensors.
    filed: Digests = field(default_factory=dict)
    stamps: dict[str, object] = field(default_factory=dict)
    #: False if a tensor does not say what the model is left with.
    is_plain: bool = True


@dataclass
class _Before:
    """The weights as they were at `Weights.expect_change`."""

    sums: dict[str, list[int]]
    tensors: str
    #: The modules that were edited or unseen.
    doubted: set[str]
    edits: int
    #: The modules that have been loaded since.
    loaded: set[str] = field(default_factory=set)
    #: Whether tensors have been loaded by a model that does not say into which modules.
    is_vague: bool = False


class Weights:
    #: The one whose model is in its ``load_weights``, to which a loader may name its files.
    loading: ClassVar[Weights | None] = None

    def __init__(self, model: torch.nn.Module) -> None:
        """Call before the model is loaded, and `start` once it is ready to serve."""
        self.model = model
        #: Whether tensors have been loaded since the last `read`.
        self.changed = False
        # Engines swap and drop modules after loading, and must get their memory back. A lone number
        # is a scale, which checkpoints may leave out.
        self._modules: weakref.WeakValueDictionary[str, torch.nn.Module] = (
            weakref.WeakValueDictionary(
                (_module_of(name), model.get_submodule(_module_of(name)))
                for name, parameter in model.named_parameters()
                if parameter.numel() > 1
            )
        )
        #: The modules that a whole checkpoint is reported to fill.
        self._filled = set(self._modules)
        self._digests: Digests = {}
        #: Their name, until the next load.
        self._named: str | None = None
        self._load = _Load()
        self._unseen = set(self._modules)
        self._edited: set[str] = set()
        self._edits = 0
        #: The tensors that have not been loaded since the last edit.
        self._stale: set[str] = set()
        self._starts_plainly = True
        self._started_as: str | None = None
        self._before: _Before | None = None
        if hasattr(model, "load_weights"):
            self._watch(model)

    def add_files(self, paths: list[str], prefix: str = "") -> None:
        """Names the safetensors files from which the running ``load_weights`` is about to read."""
        self._load.stamps |= zip(paths, checkpoint.stamp(paths), strict=True)
        self._load.filed |= checkpoint.read_files(paths, prefix)

    def start(self, lender: Weights | None = None) -> None:
        """Modules whose parameters are all ``lender``'s are left for it to follow."""
        if lender is not None:
            lent = {one.data_ptr() for one in lender.model.parameters()}
            for name, module in list(self._modules.items()):
                if all(one.data_ptr() in lent for one in module.parameters(recurse=False)):
                    del self._modules[name]
        self._started_as = self._name()
        if self._digests and self._starts_plainly:
            self._unseen.clear()

    def expect_change(self) -> None:
        """Call before anything that might edit the weights, with no step between it and `read`.

        This and that `read` each sum every parameter, so the weights must be in memory.
        """
        if self._before is None:
            tensors = self._name()
            self._before = _Before(self._sums(), tensors, self._edited | self._unseen, self._edits)

    def edit(self) -> None:
        """Call for a change that is known to have no name, and that may come among loads."""
        self._edit(set(self._modules))

    def read(self) -> Reading:
        self.changed, tensors = False, self._name()
        if before := self._before:
            self._before = None
            differ = {name for name, now in self._sums().items() if now != before.sums.get(name)}
            loaded = set(self._modules) if before.loaded >= self._filled else before.loaded
            self._edited -= loaded - self._filled
            self._unseen -= loaded
            if before.is_vague and before.edits == self._edits:
                loaded = differ
                self._unseen -= differ
                if not self._stale and not any(name in self._modules for name in self._unseen):
                    self._edited.clear()
            # With the same name as before, the tensors' samples have missed whatever has changed.
            explained = loaded if tensors != before.tensors else loaded & before.doubted
            self._edit(differ - explained)
        edited = any(name in self._modules for name in self._edited)
        unseen = any(name in self._modules for name in self._unseen)
        as_started = tensors == self._started_as and not edited
        return Reading(tensors, as_started, unseen, edited, self._edits)

    def _name(self) -> str:
        if self._named is None:
            self._named = checkpoint.name_of(self._digests)
        return self._named

    def _edit(self, modules: set[str]) -> None:
        self._edited |= modules
        if modules:
            self._edits, self._stale = self._edits + 1, set(self._digests)

    def _watch(self, model: Any) -> None:
        load_weights = model.load_weights

        @functools.wraps(load_weights)
        def watched(weights: Iterable[Any], *arguments: Any, **keywords: Any) -> Any:
            if Weights.loading is self:
                return load_weights(weights, *arguments, **keywords)
            with self._loading():
                passing = self._pass(weights)
                # A model may go through a list more than once.
                given = passing if isinstance(weights, Iterator) else list(passing)
                loaded = load_weights(given, *arguments, **keywords)
                self._finish(loaded)
            return loaded

        model.load_weights = watched

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        outer, Weights.loading, self.changed = Weights.loading, self, True
        try:
            yield
        except BaseException:
            self._edit(self._filled)
            raise
        finally:
            Weights.loading, self._load, self._named = outer, _Load(), None

    def _pass(self, weights: Iterable[Any]) -> Iterator[Any]:
        load, is_first = self._load, self._started_as is None
        for item in weights:
            name, tensor = item[:2]
            if is_first and name in load.filed:
                pass
            elif type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
                # A loader may put several of its files' tensors together, as for TorchAO.
                load.is_plain &= is_first and bool(load.filed)
            else:
                sample = checkpoint.sample_tensor(name, tensor)
                load.passed[name] = checkpoint.digest_tensor(name, tensor, sample)
                load.is_plain &= is_first or not _is_patch(sample, tensor.dtype)
            yield item

    def _finish(self, loaded: object) -> None:
        """``loaded`` has the names of the parameters that were written, if the model says."""
        load = self._load
        modules = set(self._modules)
        is_vague = True
        if isinstance(loaded, set | frozenset | list):
            modules, is_vague = modules & {_module_of(name) for name in loaded}, False
        files_held = checkpoint.stamp(load.stamps) == list(load.stamps.values())
        if self._started_as is None:
            self._digests |= load.filed | load.passed
            self._starts_plainly &= load.is_plain and files_held
            self._filled = modules or self._filled
        elif load.is_plain and is_vague:
            # It may be a single tensor, so it replaces only those of its own names.
            self._digests |= load.passed
            self._stale -= load.passed.keys()
            if self._before:
                self._before.is_vague = True
            elif not self._stale and not self._unseen:
                self._edited.clear()
        elif load.is_plain:
            is_whole = modules >= self._filled and load.passed.items() <= load.filed.items()
            # A whole checkpoint leaves nothing of tensors that only the last one had.
            if load.filed and is_whole and files_held:
                self._digests = load.filed
            else:
                self._digests |= load.passed
            self._edited -= modules
            self._unseen -= modules
            if self._before:
                self._before.loaded |= modules
        elif self._before and not is_vague:
            self._before.loaded -= modules
        else:
            self._edit(modules)

    def _sums(self) -> dict[str, list[int]]:
        sums, counted = {}, set()
        for name, module in self._modules.items():
            # A tied parameter is loaded only through the first module that has it.
            own = [one for one in module.parameters(recurse=False) if id(one) not in counted]
            counted |= {id(one) for one in own}
            sums[name] = [number for one in own for number in _sum(one.data)]
        return sums


def _module_of(parameter: str) -> str:
    """LoRA moves a layer's parameters into its ``base_layer``."""
    return parameter.replace(".base_layer.", ".").rpartition(".")[0]


def _is_patch(sample: bytes, dtype: torch.dtype) -> bool:
    """A sparse update comes as a tensor with NaN wherever the old value stays."""
    wide = dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    if not wide or not sample:
        return False
    return bool(torch.frombuffer(bytearray(sample), dtype=dtype).isnan().any())


def _sum(tensor: Any) -> list[int]:
    """Depends on every byte and on its place, and is worked out on the tensor's own device."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [number for one in inner for number in _sum(one)]
    if tensor.is_meta or tensor.layout != torch.strided or not tensor.numel():
        return []
    # In the order of its memory, a transposed parameter needs no copy.
    order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
    data = tensor.permute(order).contiguous().view(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    whole = len(data) - len(data) % 8192
    rows = data[:whole].view(torch.int64).view(-1, 1024)
    lines = torch.cat([rows.sum(0), rows.sum(1), data[whole:].long()])
    odd = torch.arange(1, 2 * len(lines), 2, device=lines.device)
    # The shift mixes in high bits, whose changes could otherwise cancel each other.
    return [int(((lines ^ (lines >> 29)) * odd).sum())]
