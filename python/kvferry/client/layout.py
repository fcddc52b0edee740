"""Describing a pool. proto/kvferry/v1/layout.proto defines each field."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from kvferry.client.errors import Error
from kvferry.v1 import layout_pb2

ORDERS = ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
_KINDS = {
    "full": layout_pb2.Group.KIND_FULL,
    "window": layout_pb2.Group.KIND_WINDOW,
    "state": layout_pb2.Group.KIND_STATE,
}


@dataclass(frozen=True)
class Part:
    """Where ``bytes`` bytes of every cell of a layer lie. Strides count bytes."""

    region: int
    offset: int
    bytes: int
    block_stride: int
    head_stride: int
    token_stride: int


@dataclass(frozen=True)
class Layer:
    """One cache of one layer, by model-wide index. A cell is its parts, concatenated."""

    index: int
    parts: Sequence[Part]
    cache: int = 0


@dataclass(frozen=True, kw_only=True)
class Group:
    """Layers that share one block list."""

    num_blocks: int
    block_tokens: int
    #: The model's total. This rank holds ``local_heads`` (by default all) from ``first_head`` on.
    heads: int
    format: str
    layers: Sequence[Layer]
    kind: str = "full"
    first_head: int = 0
    local_heads: int | None = None
    window_tokens: int = 0
    tokens_per_cell: int = 1
    packing: str = ""
    dcp_size: int = 1
    dcp_rank: int = 0
    dcp_interleave: int = 1
    #: False if the engine needs none of it where a block ends, so that reuse can leave it out.
    reused: bool = True
    #: Groups whose block ids come from separate allocators give separate numbers here.
    id_space: int = 0

    @property
    def span(self) -> int:
        """The tokens that one block id covers, unless it is a state's."""
        return self.block_tokens * self.dcp_size

    @property
    def held_heads(self) -> int:
        return self.heads if self.local_heads is None else self.local_heads

    def encode(self) -> layout_pb2.Group:
        if self.kind not in _KINDS:
            raise Error(f"kind is {self.kind!r}; use one of {', '.join(_KINDS)}")
        fields = asdict(self)
        del fields["reused"], fields["id_space"]
        fields.update(kind=_KINDS[self.kind], local_heads=self.held_heads)
        return layout_pb2.Group(**fields)


@dataclass(frozen=True, kw_only=True)
class PoolLayout:
    """A whole pool: its cache groups, and the rank's place in its engine."""

    #: The model's number of layers, over all pipeline stages.
    layers: int
    groups: Sequence[Group]
    rank: int = 0
    num_ranks: int = 1
    #: What else decides the cells' contents. Two sides must agree on each name that both give.
    made_with: Mapping[str, str] = field(default_factory=dict)

    def encode(self) -> layout_pb2.Layout:
        if not all(isinstance(text, str) for pair in self.made_with.items() for text in pair):
            raise Error(f"made_with must map strings to strings, not {self.made_with!r}")
        groups = [group.encode() for group in self.groups]
        return layout_pb2.Layout(layers=self.layers, groups=groups)

    def region_bytes(self) -> list[int]:
        """The least size of each region."""
        sizes: dict[int, int] = {}
        for group in self.groups:
            cells = 1 if group.kind == "state" else group.block_tokens // group.tokens_per_cell
            for part in (part for layer in group.layers for part in layer.parts):
                end = (
                    part.offset
                    + (group.num_blocks - 1) * part.block_stride
                    + (group.held_heads - 1) * part.head_stride
                    + (cells - 1) * part.token_stride
                    + part.bytes
                )
                sizes[part.region] = max(sizes.get(part.region, 0), end)
        return [sizes.get(region, 1) for region in range(max(sizes, default=0) + 1)]


@dataclass(frozen=True)
class Layout:
    """Shorthand for a pool with one dense group of full-attention layers.

    ``layers`` and ``heads`` are the model's totals. A rank holds its contiguous share of each; with
    more ranks than heads, head ``tp_rank * heads // tp_size``. ``order`` spells the physical
    nesting of Layer, Block, Head, tokeN and Cell.
    """

    layers: int
    heads: int
    block_tokens: int
    cell_bytes: int
    format: str
    order: str = "LBHNC"
    tp_rank: int = 0
    tp_size: int = 1
    dcp_size: int = 1
    #: By default ``tp_rank % dcp_size``.
    dcp_rank: int | None = None
    dcp_interleave: int = 1
    pp_rank: int = 0
    pp_size: int = 1

    def __post_init__(self) -> None:
        counts = ("layers", "heads", "block_tokens", "cell_bytes", "tp_size", "dcp_size", "pp_size")
        for name in counts:
            if getattr(self, name) < 1:
                raise Error(f"{name} is {getattr(self, name)}; it must be at least 1")
        if self.order not in ORDERS:
            raise Error(f"order is {self.order!r}; use one of {', '.join(ORDERS)}")
        for name, rank, size in (
            ("tp", self.tp_rank, self.tp_size),
            ("pp", self.pp_rank, self.pp_size),
        ):
            if not 0 <= rank < size:
                raise Error(f"{name}_rank is {rank}; it must be below {name}_size {size}")
        if self.heads > self.tp_size and self.heads % self.tp_size:
            raise Error(f"{self.heads} heads cannot be shared evenly by tp_size {self.tp_size}")
        if self.pp_size > self.layers:
            raise Error(f"pp_size {self.pp_size} is more than the {self.layers} layers")

    def pool(self, num_blocks: int) -> PoolLayout:
        """The same in full, for a pool of ``num_blocks`` blocks in one region."""
        if num_blocks < 1:
            raise Error(f"num_blocks is {num_blocks}; it must be at least 1")
        first = self.pp_rank * self.layers // self.pp_size
        indices = range(first, (self.pp_rank + 1) * self.layers // self.pp_size)
        local_heads = max(1, self.heads // self.tp_size)
        counts = {"L": len(indices), "B": num_blocks, "H": local_heads, "N": self.block_tokens}
        strides, size = {}, self.cell_bytes
        for axis in reversed(self.order[:-1]):
            strides[axis] = size
            size *= counts[axis]
        block, head, token = strides["B"], strides["H"], strides["N"]
        group = Group(
            num_blocks=num_blocks,
            block_tokens=self.block_tokens,
            heads=self.heads,
            first_head=self.tp_rank * self.heads // self.tp_size,
            local_heads=local_heads,
            format=self.format,
            dcp_size=self.dcp_size,
            dcp_rank=self.tp_rank % self.dcp_size if self.dcp_rank is None else self.dcp_rank,
            dcp_interleave=self.dcp_interleave,
            layers=[
                Layer(index, [Part(0, n * strides["L"], self.cell_bytes, block, head, token)])
                for n, index in enumerate(indices)
            ],
        )
        return PoolLayout(
            layers=self.layers,
            groups=[group],
            rank=self.pp_rank * self.tp_size + self.tp_rank,
            num_ranks=self.pp_size * self.tp_size,
        )
