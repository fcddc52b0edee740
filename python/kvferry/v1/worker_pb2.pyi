from kvferry.v1 import layout_pb2 as _layout_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ShareMemory(_message.Message):
    __slots__ = ("version", "regions", "generations", "made_with")
    class MadeWithEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    MADE_WITH_FIELD_NUMBER: _ClassVar[int]
    version: int
    regions: _containers.RepeatedCompositeFieldContainer[Region]
    generations: int
    made_with: _containers.ScalarMap[str, str]
    def __init__(self, version: _Optional[int] = ..., regions: _Optional[_Iterable[_Union[Region, _Mapping]]] = ..., generations: _Optional[int] = ..., made_with: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Region(_message.Message):
    __slots__ = ("bytes", "host", "cuda", "vmm")
    class Host(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Cuda(_message.Message):
        __slots__ = ("gpu", "handle", "offset", "pid")
        GPU_FIELD_NUMBER: _ClassVar[int]
        HANDLE_FIELD_NUMBER: _ClassVar[int]
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        PID_FIELD_NUMBER: _ClassVar[int]
        gpu: str
        handle: bytes
        offset: int
        pid: int
        def __init__(self, gpu: _Optional[str] = ..., handle: _Optional[bytes] = ..., offset: _Optional[int] = ..., pid: _Optional[int] = ...) -> None: ...
    class Vmm(_message.Message):
        __slots__ = ("gpu", "mapped_bytes", "offset")
        GPU_FIELD_NUMBER: _ClassVar[int]
        MAPPED_BYTES_FIELD_NUMBER: _ClassVar[int]
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        gpu: str
        mapped_bytes: int
        offset: int
        def __init__(self, gpu: _Optional[str] = ..., mapped_bytes: _Optional[int] = ..., offset: _Optional[int] = ...) -> None: ...
    BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    CUDA_FIELD_NUMBER: _ClassVar[int]
    VMM_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    host: Region.Host
    cuda: Region.Cuda
    vmm: Region.Vmm
    def __init__(self, bytes: _Optional[int] = ..., host: _Optional[_Union[Region.Host, _Mapping]] = ..., cuda: _Optional[_Union[Region.Cuda, _Mapping]] = ..., vmm: _Optional[_Union[Region.Vmm, _Mapping]] = ...) -> None: ...

class Chunks(_message.Message):
    __slots__ = ("chunks",)
    class Chunk(_message.Message):
        __slots__ = ("bytes", "fabric_handle")
        BYTES_FIELD_NUMBER: _ClassVar[int]
        FABRIC_HANDLE_FIELD_NUMBER: _ClassVar[int]
        bytes: int
        fabric_handle: bytes
        def __init__(self, bytes: _Optional[int] = ..., fabric_handle: _Optional[bytes] = ...) -> None: ...
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    chunks: _containers.RepeatedCompositeFieldContainer[Chunks.Chunk]
    def __init__(self, chunks: _Optional[_Iterable[_Union[Chunks.Chunk, _Mapping]]] = ...) -> None: ...

class Lifeline(_message.Message):
    __slots__ = ("token", "refusal", "detached", "chunks_wanted")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    DETACHED_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_WANTED_FIELD_NUMBER: _ClassVar[int]
    token: bytes
    refusal: str
    detached: bool
    chunks_wanted: int
    def __init__(self, token: _Optional[bytes] = ..., refusal: _Optional[str] = ..., detached: bool = ..., chunks_wanted: _Optional[int] = ...) -> None: ...

class WorkerMessage(_message.Message):
    __slots__ = ("attach", "offer", "extend", "hold", "load", "cancel", "release", "publish", "share", "lookup", "fetch", "load_or_fetch", "reject", "progress", "clear_cache")
    ATTACH_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    EXTEND_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    PUBLISH_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    LOAD_OR_FETCH_FIELD_NUMBER: _ClassVar[int]
    REJECT_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    CLEAR_CACHE_FIELD_NUMBER: _ClassVar[int]
    attach: Attach
    offer: Offer
    extend: Extend
    hold: Hold
    load: Load
    cancel: Cancel
    release: Release
    publish: Publish
    share: SharePrefix
    lookup: Lookup
    fetch: FetchPrefix
    load_or_fetch: LoadOrFetch
    reject: Reject
    progress: Progress
    clear_cache: ClearCache
    def __init__(self, attach: _Optional[_Union[Attach, _Mapping]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., extend: _Optional[_Union[Extend, _Mapping]] = ..., hold: _Optional[_Union[Hold, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., publish: _Optional[_Union[Publish, _Mapping]] = ..., share: _Optional[_Union[SharePrefix, _Mapping]] = ..., lookup: _Optional[_Union[Lookup, _Mapping]] = ..., fetch: _Optional[_Union[FetchPrefix, _Mapping]] = ..., load_or_fetch: _Optional[_Union[LoadOrFetch, _Mapping]] = ..., reject: _Optional[_Union[Reject, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., clear_cache: _Optional[_Union[ClearCache, _Mapping]] = ...) -> None: ...

class SidecarMessage(_message.Message):
    __slots__ = ("attached", "released", "outcome", "found")
    ATTACHED_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    attached: Attached
    released: Released
    outcome: Outcome
    found: Found
    def __init__(self, attached: _Optional[_Union[Attached, _Mapping]] = ..., released: _Optional[_Union[Released, _Mapping]] = ..., outcome: _Optional[_Union[Outcome, _Mapping]] = ..., found: _Optional[_Union[Found, _Mapping]] = ...) -> None: ...

class Attach(_message.Message):
    __slots__ = ("token", "engine_id", "role", "model", "on_load_failure", "rank", "num_ranks", "layout", "events", "settings", "reuse")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    ENGINE_ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ON_LOAD_FAILURE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    NUM_RANKS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    REUSE_FIELD_NUMBER: _ClassVar[int]
    token: bytes
    engine_id: str
    role: str
    model: str
    on_load_failure: str
    rank: int
    num_ranks: int
    layout: _layout_pb2.Layout
    events: EventsConfig
    settings: _containers.ScalarMap[str, str]
    reuse: _containers.RepeatedCompositeFieldContainer[GroupReuse]
    def __init__(self, token: _Optional[bytes] = ..., engine_id: _Optional[str] = ..., role: _Optional[str] = ..., model: _Optional[str] = ..., on_load_failure: _Optional[str] = ..., rank: _Optional[int] = ..., num_ranks: _Optional[int] = ..., layout: _Optional[_Union[_layout_pb2.Layout, _Mapping]] = ..., events: _Optional[_Union[EventsConfig, _Mapping]] = ..., settings: _Optional[_Mapping[str, str]] = ..., reuse: _Optional[_Iterable[_Union[GroupReuse, _Mapping]]] = ...) -> None: ...

class GroupReuse(_message.Message):
    __slots__ = ("left_out", "id_space")
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    ID_SPACE_FIELD_NUMBER: _ClassVar[int]
    left_out: bool
    id_space: int
    def __init__(self, left_out: bool = ..., id_space: _Optional[int] = ...) -> None: ...

class EventsConfig(_message.Message):
    __slots__ = ("source", "source_replay", "publish", "replay", "topic")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_REPLAY_FIELD_NUMBER: _ClassVar[int]
    PUBLISH_FIELD_NUMBER: _ClassVar[int]
    REPLAY_FIELD_NUMBER: _ClassVar[int]
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    source: str
    source_replay: str
    publish: str
    replay: str
    topic: str
    def __init__(self, source: _Optional[str] = ..., source_replay: _Optional[str] = ..., publish: _Optional[str] = ..., replay: _Optional[str] = ..., topic: _Optional[str] = ...) -> None: ...

class Publish(_message.Message):
    __slots__ = ("sequence", "payload")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    payload: bytes
    def __init__(self, sequence: _Optional[int] = ..., payload: _Optional[bytes] = ...) -> None: ...

class Attached(_message.Message):
    __slots__ = ("address", "identity")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    address: str
    identity: bytes
    def __init__(self, address: _Optional[str] = ..., identity: _Optional[bytes] = ...) -> None: ...

class Blocks(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("request_id", "ticket", "digest", "blocks", "ready_tokens", "extra")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    READY_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EXTRA_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    ticket: bytes
    digest: bytes
    blocks: _containers.RepeatedCompositeFieldContainer[Blocks]
    ready_tokens: int
    extra: bytes
    def __init__(self, request_id: _Optional[str] = ..., ticket: _Optional[bytes] = ..., digest: _Optional[bytes] = ..., blocks: _Optional[_Iterable[_Union[Blocks, _Mapping]]] = ..., ready_tokens: _Optional[int] = ..., extra: _Optional[bytes] = ...) -> None: ...

class Extend(_message.Message):
    __slots__ = ("request_id", "blocks", "ready_tokens", "extra")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    READY_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EXTRA_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    blocks: _containers.RepeatedCompositeFieldContainer[Blocks]
    ready_tokens: int
    extra: bytes
    def __init__(self, request_id: _Optional[str] = ..., blocks: _Optional[_Iterable[_Union[Blocks, _Mapping]]] = ..., ready_tokens: _Optional[int] = ..., extra: _Optional[bytes] = ...) -> None: ...

class Hold(_message.Message):
    __slots__ = ("request_id", "ticket", "digest")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    ticket: bytes
    digest: bytes
    def __init__(self, request_id: _Optional[str] = ..., ticket: _Optional[bytes] = ..., digest: _Optional[bytes] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("request_id", "ticket", "digest", "blocks", "cached_tokens", "annotations")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ANNOTATIONS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    ticket: bytes
    digest: bytes
    blocks: _containers.RepeatedCompositeFieldContainer[Blocks]
    cached_tokens: int
    annotations: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, request_id: _Optional[str] = ..., ticket: _Optional[bytes] = ..., digest: _Optional[bytes] = ..., blocks: _Optional[_Iterable[_Union[Blocks, _Mapping]]] = ..., cached_tokens: _Optional[int] = ..., annotations: _Optional[_Iterable[str]] = ...) -> None: ...

class LoadOrFetch(_message.Message):
    __slots__ = ("load", "prompt")
    LOAD_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    load: Load
    prompt: Prompt
    def __init__(self, load: _Optional[_Union[Load, _Mapping]] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ...) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("token_ids", "context")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    token_ids: bytes
    context: bytes
    def __init__(self, token_ids: _Optional[bytes] = ..., context: _Optional[bytes] = ...) -> None: ...

class SharePrefix(_message.Message):
    __slots__ = ("prompt", "blocks", "generations", "request_id", "first_token", "block_hashes")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_FIELD_NUMBER: _ClassVar[int]
    BLOCK_HASHES_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    blocks: _containers.RepeatedCompositeFieldContainer[Blocks]
    generations: _containers.RepeatedScalarFieldContainer[int]
    request_id: str
    first_token: int
    block_hashes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., blocks: _Optional[_Iterable[_Union[Blocks, _Mapping]]] = ..., generations: _Optional[_Iterable[int]] = ..., request_id: _Optional[str] = ..., first_token: _Optional[int] = ..., block_hashes: _Optional[_Iterable[int]] = ...) -> None: ...

class ClearCache(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Lookup(_message.Message):
    __slots__ = ("id", "prompt", "sources", "engine_id")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    ENGINE_ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    prompt: Prompt
    sources: _containers.RepeatedScalarFieldContainer[bytes]
    engine_id: str
    def __init__(self, id: _Optional[int] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ..., sources: _Optional[_Iterable[bytes]] = ..., engine_id: _Optional[str] = ...) -> None: ...

class Found(_message.Message):
    __slots__ = ("id", "tokens", "source")
    ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    id: int
    tokens: int
    source: bytes
    def __init__(self, id: _Optional[int] = ..., tokens: _Optional[int] = ..., source: _Optional[bytes] = ...) -> None: ...

class FetchPrefix(_message.Message):
    __slots__ = ("request_id", "prompt", "blocks", "cached_tokens", "sources", "exact")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    prompt: Prompt
    blocks: _containers.RepeatedCompositeFieldContainer[Blocks]
    cached_tokens: int
    sources: _containers.RepeatedScalarFieldContainer[bytes]
    exact: bool
    def __init__(self, request_id: _Optional[str] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ..., blocks: _Optional[_Iterable[_Union[Blocks, _Mapping]]] = ..., cached_tokens: _Optional[int] = ..., sources: _Optional[_Iterable[bytes]] = ..., exact: bool = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ("request_id",)
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    def __init__(self, request_id: _Optional[str] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("ticket", "digest")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    ticket: bytes
    digest: bytes
    def __init__(self, ticket: _Optional[bytes] = ..., digest: _Optional[bytes] = ...) -> None: ...

class Reject(_message.Message):
    __slots__ = ("ticket",)
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ticket: bytes
    def __init__(self, ticket: _Optional[bytes] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("requests", "offers_on_arrival")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    OFFERS_ON_ARRIVAL_FIELD_NUMBER: _ClassVar[int]
    requests: int
    offers_on_arrival: bool
    def __init__(self, requests: _Optional[int] = ..., offers_on_arrival: bool = ...) -> None: ...

class Released(_message.Message):
    __slots__ = ("request_id", "cause", "message")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    cause: str
    message: str
    def __init__(self, request_id: _Optional[str] = ..., cause: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("request_id", "status", "valid_tokens", "failure", "transport", "fabric", "extra", "nanoseconds")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    VALID_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    FABRIC_FIELD_NUMBER: _ClassVar[int]
    EXTRA_FIELD_NUMBER: _ClassVar[int]
    NANOSECONDS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    status: str
    valid_tokens: int
    failure: _layout_pb2.Failure
    transport: str
    fabric: str
    extra: bytes
    nanoseconds: Nanoseconds
    def __init__(self, request_id: _Optional[str] = ..., status: _Optional[str] = ..., valid_tokens: _Optional[int] = ..., failure: _Optional[_Union[_layout_pb2.Failure, _Mapping]] = ..., transport: _Optional[str] = ..., fabric: _Optional[str] = ..., extra: _Optional[bytes] = ..., nanoseconds: _Optional[_Union[Nanoseconds, _Mapping]] = ...) -> None: ...

class Nanoseconds(_message.Message):
    __slots__ = ("connect", "wait_for_offer", "queue", "transfer")
    CONNECT_FIELD_NUMBER: _ClassVar[int]
    WAIT_FOR_OFFER_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    connect: int
    wait_for_offer: int
    queue: int
    transfer: int
    def __init__(self, connect: _Optional[int] = ..., wait_for_offer: _Optional[int] = ..., queue: _Optional[int] = ..., transfer: _Optional[int] = ...) -> None: ...
