"""What the scheduler's half of the connector tells every worker's half, in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvferry.client.tokens import Digest, Tokens

#: One list of block ids for each of vLLM's cache groups.
Blocks = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Epoch:
    """What the scheduler takes a request to be computed with. Workers know what it really was."""

    #: How often the engine's identity had changed.
    number: int = 0
    #: vLLM's id of its LoRA adapter, and the name of that adapter's content.
    adapter_id: int = 0
    adapter: str = ""


@dataclass(frozen=True)
class Prompt:
    """The tokens that a ticket should cover, and all else that their pages depend on."""

    token_ids: Tokens | Digest
    context: bytes
    epoch: Epoch = Epoch()


@dataclass(frozen=True)
class FullPrompt(Prompt):
    """A prompt with its tokens, which reuse needs."""

    token_ids: Tokens


@dataclass(frozen=True)
class Offer:
    request_id: str
    ticket: object
    prompt: Prompt
    blocks: Blocks
    #: Set for a growing lease, whose ``request_id`` is not one of vLLM's.
    ready_tokens: int | None = None
    #: The last step that wrote to the blocks. By default, any step before the one that brings this.
    written_in: int | None = None


@dataclass(frozen=True)
class Extend:
    request_id: str
    blocks: Blocks
    ready_tokens: int
    written_in: int | None = None


@dataclass(frozen=True)
class Hold:
    request_id: str
    ticket: object
    prompt: Prompt


@dataclass(frozen=True)
class Load:
    request_id: str
    ticket: object
    prompt: Prompt
    blocks: Blocks
    cached_tokens: int
    #: The ticket is decode's own guess, made while prefill had not answered.
    guessed: bool = False
    #: What to fetch from the ticket's engine if the lease is gone.
    retry: FullPrompt | None = None
    #: Whether the device may still be writing to the blocks.
    waits: bool = True


@dataclass(frozen=True)
class Fetch:
    request_id: str
    source: object
    prompt: FullPrompt
    blocks: Blocks
    cached_tokens: int
    waits: bool = True


@dataclass(frozen=True)
class Cancel:
    """Ends a hold, a load or a fetch, and so releases any ticket."""

    request_id: str


@dataclass(frozen=True)
class Release:
    """Releases a ticket, if it was made for this prompt."""

    ticket: object
    prompt: Prompt


@dataclass(frozen=True)
class Reject:
    """The engine has turned a ticket's request away, and may not have its prompt."""

    ticket: object


@dataclass(frozen=True)
class Bypass:
    """Counts a request that decode was told to prefill itself, and releases any ticket it has."""

    request_id: str
    ticket: object
    prompt: Prompt


@dataclass(frozen=True)
class Unused:
    """Counts and logs tokens at a ticket's end that this engine must compute itself."""

    request_id: str
    ticket_tokens: int
    tokens: int


Command = Offer | Extend | Hold | Load | Fetch | Cancel | Release | Reject | Bypass | Unused


@dataclass(frozen=True)
class Share:
    """Whole blocks and their tokens, which follow those of the last share of this name."""

    name: str
    prompt: FullPrompt
    blocks: Blocks
    first_token: int
    #: What KV events call the blocks, if those are on.
    hashes: Sequence[bytes] = ()


@dataclass
class Changes:
    """What one step does to the shared blocks, in the order of these fields."""

    evicts_all: bool = False
    #: Whether the node's cache is emptied too.
    clears_cache: bool = False
    #: Blocks that earlier steps wrote.
    shares: list[Share] = field(default_factory=list)
    #: Blocks that this step or a later one may write.
    evicted: set[int] = field(default_factory=set)
