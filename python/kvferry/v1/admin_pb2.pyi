from kvferry.v1 import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("grace_ms",)
    GRACE_MS_FIELD_NUMBER: _ClassVar[int]
    grace_ms: int
    def __init__(self, grace_ms: _Optional[int] = ...) -> None: ...

class DrainReply(_message.Message):
    __slots__ = ("left",)
    LEFT_FIELD_NUMBER: _ClassVar[int]
    left: int
    def __init__(self, left: _Optional[int] = ...) -> None: ...

class Cleared(_message.Message):
    __slots__ = ("blocks", "bytes")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    bytes: int
    def __init__(self, blocks: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...

class RankList(_message.Message):
    __slots__ = ("ranks",)
    class Rank(_message.Message):
        __slots__ = ("engine_id", "rank", "num_ranks", "role", "model", "settings", "layout", "made_with")
        class SettingsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        class MadeWithEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        ENGINE_ID_FIELD_NUMBER: _ClassVar[int]
        RANK_FIELD_NUMBER: _ClassVar[int]
        NUM_RANKS_FIELD_NUMBER: _ClassVar[int]
        ROLE_FIELD_NUMBER: _ClassVar[int]
        MODEL_FIELD_NUMBER: _ClassVar[int]
        SETTINGS_FIELD_NUMBER: _ClassVar[int]
        LAYOUT_FIELD_NUMBER: _ClassVar[int]
        MADE_WITH_FIELD_NUMBER: _ClassVar[int]
        engine_id: str
        rank: int
        num_ranks: int
        role: str
        model: str
        settings: _containers.ScalarMap[str, str]
        layout: bytes
        made_with: _containers.ScalarMap[str, str]
        def __init__(self, engine_id: _Optional[str] = ..., rank: _Optional[int] = ..., num_ranks: _Optional[int] = ..., role: _Optional[str] = ..., model: _Optional[str] = ..., settings: _Optional[_Mapping[str, str]] = ..., layout: _Optional[bytes] = ..., made_with: _Optional[_Mapping[str, str]] = ...) -> None: ...
    RANKS_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedCompositeFieldContainer[RankList.Rank]
    def __init__(self, ranks: _Optional[_Iterable[_Union[RankList.Rank, _Mapping]]] = ...) -> None: ...

class SidecarStatus(_message.Message):
    __slots__ = ("ready", "version", "address", "transport", "nixl", "ranks", "leases", "loads", "holds", "slots_in_use", "slots_quarantined", "relays", "bypasses", "peers", "cache", "reuse_from", "recent", "slow")
    class Rank(_message.Message):
        __slots__ = ("engine_id", "rank", "role", "model", "on_load_failure", "device", "pool_bytes", "identity", "settings", "requests", "reuse")
        class SettingsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        ENGINE_ID_FIELD_NUMBER: _ClassVar[int]
        RANK_FIELD_NUMBER: _ClassVar[int]
        ROLE_FIELD_NUMBER: _ClassVar[int]
        MODEL_FIELD_NUMBER: _ClassVar[int]
        ON_LOAD_FAILURE_FIELD_NUMBER: _ClassVar[int]
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        POOL_BYTES_FIELD_NUMBER: _ClassVar[int]
        IDENTITY_FIELD_NUMBER: _ClassVar[int]
        SETTINGS_FIELD_NUMBER: _ClassVar[int]
        REQUESTS_FIELD_NUMBER: _ClassVar[int]
        REUSE_FIELD_NUMBER: _ClassVar[int]
        engine_id: str
        rank: int
        role: str
        model: str
        on_load_failure: str
        device: str
        pool_bytes: int
        identity: str
        settings: _containers.ScalarMap[str, str]
        requests: int
        reuse: SidecarStatus.Reuse
        def __init__(self, engine_id: _Optional[str] = ..., rank: _Optional[int] = ..., role: _Optional[str] = ..., model: _Optional[str] = ..., on_load_failure: _Optional[str] = ..., device: _Optional[str] = ..., pool_bytes: _Optional[int] = ..., identity: _Optional[str] = ..., settings: _Optional[_Mapping[str, str]] = ..., requests: _Optional[int] = ..., reuse: _Optional[_Union[SidecarStatus.Reuse, _Mapping]] = ...) -> None: ...
    class Reuse(_message.Message):
        __slots__ = ("partners", "lookups", "hits", "fetched_tokens", "last_failure")
        PARTNERS_FIELD_NUMBER: _ClassVar[int]
        LOOKUPS_FIELD_NUMBER: _ClassVar[int]
        HITS_FIELD_NUMBER: _ClassVar[int]
        FETCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
        LAST_FAILURE_FIELD_NUMBER: _ClassVar[int]
        partners: _containers.RepeatedCompositeFieldContainer[SidecarStatus.Partner]
        lookups: int
        hits: int
        fetched_tokens: int
        last_failure: str
        def __init__(self, partners: _Optional[_Iterable[_Union[SidecarStatus.Partner, _Mapping]]] = ..., lookups: _Optional[int] = ..., hits: _Optional[int] = ..., fetched_tokens: _Optional[int] = ..., last_failure: _Optional[str] = ...) -> None: ...
    class Partner(_message.Message):
        __slots__ = ("engine_id", "addresses")
        ENGINE_ID_FIELD_NUMBER: _ClassVar[int]
        ADDRESSES_FIELD_NUMBER: _ClassVar[int]
        engine_id: str
        addresses: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, engine_id: _Optional[str] = ..., addresses: _Optional[_Iterable[str]] = ...) -> None: ...
    class Lease(_message.Message):
        __slots__ = ("engine_id", "rank", "request_id", "num_tokens", "ready_tokens", "consumer", "expires_in_ms")
        ENGINE_ID_FIELD_NUMBER: _ClassVar[int]
        RANK_FIELD_NUMBER: _ClassVar[int]
        REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
        NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
        READY_TOKENS_FIELD_NUMBER: _ClassVar[int]
        CONSUMER_FIELD_NUMBER: _ClassVar[int]
        EXPIRES_IN_MS_FIELD_NUMBER: _ClassVar[int]
        engine_id: str
        rank: int
        request_id: str
        num_tokens: int
        ready_tokens: int
        consumer: str
        expires_in_ms: int
        def __init__(self, engine_id: _Optional[str] = ..., rank: _Optional[int] = ..., request_id: _Optional[str] = ..., num_tokens: _Optional[int] = ..., ready_tokens: _Optional[int] = ..., consumer: _Optional[str] = ..., expires_in_ms: _Optional[int] = ...) -> None: ...
    class Load(_message.Message):
        __slots__ = ("engine_id", "rank", "request_id", "num_tokens", "valid_tokens", "age_ms", "peer", "seconds")
        ENGINE_ID_FIELD_NUMBER: _ClassVar[int]
        RANK_FIELD_NUMBER: _ClassVar[int]
        REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
        NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
        VALID_TOKENS_FIELD_NUMBER: _ClassVar[int]
        AGE_MS_FIELD_NUMBER: _ClassVar[int]
        PEER_FIELD_NUMBER: _ClassVar[int]
        SECONDS_FIELD_NUMBER: _ClassVar[int]
        engine_id: str
        rank: int
        request_id: str
        num_tokens: int
        valid_tokens: int
        age_ms: int
        peer: str
        seconds: SidecarStatus.Seconds
        def __init__(self, engine_id: _Optional[str] = ..., rank: _Optional[int] = ..., request_id: _Optional[str] = ..., num_tokens: _Optional[int] = ..., valid_tokens: _Optional[int] = ..., age_ms: _Optional[int] = ..., peer: _Optional[str] = ..., seconds: _Optional[_Union[SidecarStatus.Seconds, _Mapping]] = ...) -> None: ...
    class Seconds(_message.Message):
        __slots__ = ("connect", "wait_for_offer", "queue", "transfer")
        CONNECT_FIELD_NUMBER: _ClassVar[int]
        WAIT_FOR_OFFER_FIELD_NUMBER: _ClassVar[int]
        QUEUE_FIELD_NUMBER: _ClassVar[int]
        TRANSFER_FIELD_NUMBER: _ClassVar[int]
        connect: float
        wait_for_offer: float
        queue: float
        transfer: float
        def __init__(self, connect: _Optional[float] = ..., wait_for_offer: _Optional[float] = ..., queue: _Optional[float] = ..., transfer: _Optional[float] = ...) -> None: ...
    class Ended(_message.Message):
        __slots__ = ("engine_id", "rank", "request_id", "status", "reason", "peer", "bytes", "seconds", "ended_unix_ms", "num_tokens", "valid_tokens")
        ENGINE_ID_FIELD_NUMBER: _ClassVar[int]
        RANK_FIELD_NUMBER: _ClassVar[int]
        REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
        STATUS_FIELD_NUMBER: _ClassVar[int]
        REASON_FIELD_NUMBER: _ClassVar[int]
        PEER_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        SECONDS_FIELD_NUMBER: _ClassVar[int]
        ENDED_UNIX_MS_FIELD_NUMBER: _ClassVar[int]
        NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
        VALID_TOKENS_FIELD_NUMBER: _ClassVar[int]
        engine_id: str
        rank: int
        request_id: str
        status: str
        reason: str
        peer: str
        bytes: int
        seconds: SidecarStatus.Seconds
        ended_unix_ms: int
        num_tokens: int
        valid_tokens: int
        def __init__(self, engine_id: _Optional[str] = ..., rank: _Optional[int] = ..., request_id: _Optional[str] = ..., status: _Optional[str] = ..., reason: _Optional[str] = ..., peer: _Optional[str] = ..., bytes: _Optional[int] = ..., seconds: _Optional[_Union[SidecarStatus.Seconds, _Mapping]] = ..., ended_unix_ms: _Optional[int] = ..., num_tokens: _Optional[int] = ..., valid_tokens: _Optional[int] = ...) -> None: ...
    class Relay(_message.Message):
        __slots__ = ("engine_id", "attached", "block_size", "source", "publish", "replay", "source_connected", "sequence", "stored_blocks", "subscribers", "batches", "clears", "snapshots", "gaps_mended", "gaps_cleared", "malformed_batches", "block_size_mismatches", "untracked_blocks")
        ENGINE_ID_FIELD_NUMBER: _ClassVar[int]
        ATTACHED_FIELD_NUMBER: _ClassVar[int]
        BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        PUBLISH_FIELD_NUMBER: _ClassVar[int]
        REPLAY_FIELD_NUMBER: _ClassVar[int]
        SOURCE_CONNECTED_FIELD_NUMBER: _ClassVar[int]
        SEQUENCE_FIELD_NUMBER: _ClassVar[int]
        STORED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        SUBSCRIBERS_FIELD_NUMBER: _ClassVar[int]
        BATCHES_FIELD_NUMBER: _ClassVar[int]
        CLEARS_FIELD_NUMBER: _ClassVar[int]
        SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
        GAPS_MENDED_FIELD_NUMBER: _ClassVar[int]
        GAPS_CLEARED_FIELD_NUMBER: _ClassVar[int]
        MALFORMED_BATCHES_FIELD_NUMBER: _ClassVar[int]
        BLOCK_SIZE_MISMATCHES_FIELD_NUMBER: _ClassVar[int]
        UNTRACKED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        engine_id: str
        attached: bool
        block_size: int
        source: str
        publish: str
        replay: str
        source_connected: bool
        sequence: int
        stored_blocks: int
        subscribers: int
        batches: int
        clears: int
        snapshots: int
        gaps_mended: int
        gaps_cleared: int
        malformed_batches: int
        block_size_mismatches: int
        untracked_blocks: int
        def __init__(self, engine_id: _Optional[str] = ..., attached: bool = ..., block_size: _Optional[int] = ..., source: _Optional[str] = ..., publish: _Optional[str] = ..., replay: _Optional[str] = ..., source_connected: bool = ..., sequence: _Optional[int] = ..., stored_blocks: _Optional[int] = ..., subscribers: _Optional[int] = ..., batches: _Optional[int] = ..., clears: _Optional[int] = ..., snapshots: _Optional[int] = ..., gaps_mended: _Optional[int] = ..., gaps_cleared: _Optional[int] = ..., malformed_batches: _Optional[int] = ..., block_size_mismatches: _Optional[int] = ..., untracked_blocks: _Optional[int] = ...) -> None: ...
    class Path(_message.Message):
        __slots__ = ("address", "transport", "state", "bytes")
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        TRANSPORT_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        address: str
        transport: str
        state: str
        bytes: int
        def __init__(self, address: _Optional[str] = ..., transport: _Optional[str] = ..., state: _Optional[str] = ..., bytes: _Optional[int] = ...) -> None: ...
    class Peer(_message.Message):
        __slots__ = ("address", "paths")
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        PATHS_FIELD_NUMBER: _ClassVar[int]
        address: str
        paths: _containers.RepeatedCompositeFieldContainer[SidecarStatus.Path]
        def __init__(self, address: _Optional[str] = ..., paths: _Optional[_Iterable[_Union[SidecarStatus.Path, _Mapping]]] = ...) -> None: ...
    class Cache(_message.Message):
        __slots__ = ("bytes", "limit", "blocks", "spare_blocks", "waiting_blocks", "oldest_ms", "kept_blocks", "received_blocks", "hit_blocks", "handed_on_blocks", "evicted_blocks", "let_go_blocks", "missed_blocks", "cleared_blocks")
        BYTES_FIELD_NUMBER: _ClassVar[int]
        LIMIT_FIELD_NUMBER: _ClassVar[int]
        BLOCKS_FIELD_NUMBER: _ClassVar[int]
        SPARE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        WAITING_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        OLDEST_MS_FIELD_NUMBER: _ClassVar[int]
        KEPT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        RECEIVED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        HIT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        HANDED_ON_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        EVICTED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        LET_GO_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        MISSED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        CLEARED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        bytes: int
        limit: int
        blocks: int
        spare_blocks: int
        waiting_blocks: int
        oldest_ms: int
        kept_blocks: int
        received_blocks: int
        hit_blocks: int
        handed_on_blocks: int
        evicted_blocks: int
        let_go_blocks: int
        missed_blocks: int
        cleared_blocks: int
        def __init__(self, bytes: _Optional[int] = ..., limit: _Optional[int] = ..., blocks: _Optional[int] = ..., spare_blocks: _Optional[int] = ..., waiting_blocks: _Optional[int] = ..., oldest_ms: _Optional[int] = ..., kept_blocks: _Optional[int] = ..., received_blocks: _Optional[int] = ..., hit_blocks: _Optional[int] = ..., handed_on_blocks: _Optional[int] = ..., evicted_blocks: _Optional[int] = ..., let_go_blocks: _Optional[int] = ..., missed_blocks: _Optional[int] = ..., cleared_blocks: _Optional[int] = ...) -> None: ...
    class Member(_message.Message):
        __slots__ = ("address", "answers", "failure")
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        ANSWERS_FIELD_NUMBER: _ClassVar[int]
        FAILURE_FIELD_NUMBER: _ClassVar[int]
        address: str
        answers: bool
        failure: str
        def __init__(self, address: _Optional[str] = ..., answers: bool = ..., failure: _Optional[str] = ...) -> None: ...
    READY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    NIXL_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    LOADS_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_IN_USE_FIELD_NUMBER: _ClassVar[int]
    SLOTS_QUARANTINED_FIELD_NUMBER: _ClassVar[int]
    RELAYS_FIELD_NUMBER: _ClassVar[int]
    BYPASSES_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    REUSE_FROM_FIELD_NUMBER: _ClassVar[int]
    RECENT_FIELD_NUMBER: _ClassVar[int]
    SLOW_FIELD_NUMBER: _ClassVar[int]
    ready: bool
    version: str
    address: str
    transport: str
    nixl: str
    ranks: _containers.RepeatedCompositeFieldContainer[SidecarStatus.Rank]
    leases: _containers.RepeatedCompositeFieldContainer[SidecarStatus.Lease]
    loads: _containers.RepeatedCompositeFieldContainer[SidecarStatus.Load]
    holds: int
    slots_in_use: int
    slots_quarantined: int
    relays: _containers.RepeatedCompositeFieldContainer[SidecarStatus.Relay]
    bypasses: int
    peers: _containers.RepeatedCompositeFieldContainer[SidecarStatus.Peer]
    cache: SidecarStatus.Cache
    reuse_from: _containers.RepeatedCompositeFieldContainer[SidecarStatus.Member]
    recent: _containers.RepeatedCompositeFieldContainer[SidecarStatus.Ended]
    slow: _containers.RepeatedCompositeFieldContainer[SidecarStatus.Ended]
    def __init__(self, ready: bool = ..., version: _Optional[str] = ..., address: _Optional[str] = ..., transport: _Optional[str] = ..., nixl: _Optional[str] = ..., ranks: _Optional[_Iterable[_Union[SidecarStatus.Rank, _Mapping]]] = ..., leases: _Optional[_Iterable[_Union[SidecarStatus.Lease, _Mapping]]] = ..., loads: _Optional[_Iterable[_Union[SidecarStatus.Load, _Mapping]]] = ..., holds: _Optional[int] = ..., slots_in_use: _Optional[int] = ..., slots_quarantined: _Optional[int] = ..., relays: _Optional[_Iterable[_Union[SidecarStatus.Relay, _Mapping]]] = ..., bypasses: _Optional[int] = ..., peers: _Optional[_Iterable[_Union[SidecarStatus.Peer, _Mapping]]] = ..., cache: _Optional[_Union[SidecarStatus.Cache, _Mapping]] = ..., reuse_from: _Optional[_Iterable[_Union[SidecarStatus.Member, _Mapping]]] = ..., recent: _Optional[_Iterable[_Union[SidecarStatus.Ended, _Mapping]]] = ..., slow: _Optional[_Iterable[_Union[SidecarStatus.Ended, _Mapping]]] = ...) -> None: ...
