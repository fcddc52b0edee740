from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Subscription(_message.Message):
    __slots__ = ("engine_id", "from_sequence")
    ENGINE_ID_FIELD_NUMBER: _ClassVar[int]
    FROM_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    engine_id: str
    from_sequence: int
    def __init__(self, engine_id: _Optional[str] = ..., from_sequence: _Optional[int] = ...) -> None: ...

class EventBatch(_message.Message):
    __slots__ = ("sequence", "topic", "payload", "block_size", "snapshot")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    topic: bytes
    payload: bytes
    block_size: int
    snapshot: bool
    def __init__(self, sequence: _Optional[int] = ..., topic: _Optional[bytes] = ..., payload: _Optional[bytes] = ..., block_size: _Optional[int] = ..., snapshot: bool = ...) -> None: ...
