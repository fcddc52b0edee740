"""Stand-ins for an engine's publisher and for a router, on libzmq as the real ones are."""

import threading
import time

import msgspec
import zmq

from harness.sidecar import wait_for

END = b"\xff" * 8
CLEARED = {"type": "AllBlocksCleared"}
encode, decode = msgspec.msgpack.encode, msgspec.msgpack.decode


def stored(hashes, parent=None, block_size=16, **fields):
    """A vLLM event. Unless given, each block's tokens follow from its hash."""
    tokens = [] if "token_ids" in fields else [t for h in hashes for t in tokens_of(h, block_size)]
    event = {"type": "BlockStored", "block_hashes": hashes, "parent_block_hash": parent}
    event |= {"token_ids": tokens, "block_size": block_size, "lora_id": None, "medium": "GPU"}
    return event | {"lora_name": None} | fields


def tokens_of(block_hash, block_size=16):
    seed = block_hash if isinstance(block_hash, int) else int.from_bytes(block_hash, "big")
    return [(seed * 31 + n) % 50_000 for n in range(block_size)]


def removed(hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU"} | fields


def batch(*events, dp_rank=0):
    return encode([time.time(), events, dp_rank])


def _socket(context, kind, **options):
    socket = context.socket(kind)
    for name, value in {"linger": 0, "rcvtimeo": 30_000, "reconnect_ivl": 10, **options}.items():
        setattr(socket, name, value)
    return socket


class Publisher:
    """``replay_limit`` cuts each replay short, and ``sglang`` leaves the topic out of it."""

    def __init__(self, endpoint, replay=None, *, topic=b"", replay_limit=None, sglang=False):
        self.topic, self.sequence, self.history = topic, 0, {}
        self._limit, self._sglang = replay_limit, sglang
        self._context = zmq.Context()
        self.socket = _socket(self._context, zmq.XPUB, sndhwm=0)
        self.socket.bind(endpoint)
        self._replayer = None
        if replay:
            router = _socket(self._context, zmq.ROUTER, sndhwm=0, rcvtimeo=-1)
            router.bind(replay)
            self._replayer = threading.Thread(target=self._replay, args=(router,), daemon=True)
            self._replayer.start()

    def wait_subscribed(self):
        while self.socket.recv()[:1] != b"\x01":
            pass
        return self

    def send(self, *events, payload=None, lost=False):
        """A ``lost`` batch reaches the replay buffer only."""
        payload = self.history[self.sequence] = batch(*events) if payload is None else payload
        if not lost:
            self.socket.send_multipart([self.topic, self.sequence.to_bytes(8, "big"), payload])
        self.sequence += 1
        return payload

    def _replay(self, router):
        topic = [] if self._sglang else [self.topic]
        try:
            while True:
                client, _, start = router.recv_multipart()
                start = int.from_bytes(start, "big")
                wanted = [item for item in list(self.history.items()) if item[0] >= start]
                for sequence, payload in wanted[: self._limit]:
                    router.send_multipart(
                        [client, b"", *topic, sequence.to_bytes(8, "big"), payload]
                    )
                router.send_multipart([client, b"", *[b""] * len(topic), END, b""])
        except zmq.ContextTerminated:
            router.close()

    def close(self):
        self.socket.close()
        self._context.term()


class View:
    """A router's belief: each block's parent and tokens, by medium and hash, in stored order."""

    def __init__(self):
        self.blocks = {}

    def apply(self, payload):
        for event in decode(payload)[1]:
            if isinstance(event, list):
                names = stored([]) if event[0] == "BlockStored" else removed([])
                event = dict(zip(names, event, strict=False))
            medium = event.get("medium") or "GPU"
            if event["type"] == "AllBlocksCleared":
                self.blocks.clear()
            elif event["type"] == "BlockRemoved":
                for block in event["block_hashes"]:
                    self.blocks.pop((medium, block), None)
            elif event["type"] == "BlockStored":
                parent, size = event["parent_block_hash"], event["block_size"]
                for n, block in enumerate(event["block_hashes"]):
                    tokens = event["token_ids"][n * size : (n + 1) * size]
                    self.blocks[medium, block] = parent, tokens
                    parent = block

    @property
    def hashes(self):
        return {block for _, block in self.blocks}


class Router(View):
    def __init__(self, endpoint, topic=b"", **options):
        super().__init__()
        self.sequences = []
        self.socket = _socket(zmq.Context.instance(), zmq.SUB, **options)
        self.socket.subscribe(topic)
        self.socket.connect(endpoint)

    def receive(self):
        """Applies the next batch, and returns its payload. Its sequence must be no lower."""
        self.topic, sequence, payload = self.socket.recv_multipart()
        self.sequences.append(int.from_bytes(sequence, "big"))
        assert self.sequences[-2:] == sorted(self.sequences[-2:])
        self.apply(payload)
        return payload

    def events(self):
        return decode(self.receive())[1]

    def until(self, hashes):
        """Receives until exactly these blocks are stored."""
        while self.hashes != set(hashes):
            self.receive()

    def close(self):
        self.socket.close()


def ask_replay(endpoint, start):
    """Each replayed batch's sequence and payload."""
    with _socket(zmq.Context.instance(), zmq.DEALER) as dealer:
        dealer.connect(endpoint)
        dealer.send_multipart([b"", start.to_bytes(8, "big")])
        batches = []
        while (frames := dealer.recv_multipart())[2] != END:
            batches.append((int.from_bytes(frames[2], "big"), frames[3]))
        assert frames == [b"", b"", END, b""]
        return batches


def relay_status(sidecar, **wanted):
    """The sidecar's only relay, once these of its fields have these values."""
    found = []

    def matches():
        found[:] = sidecar.status()["relays"]
        return len(found) == 1 and wanted.items() <= found[0].items()

    try:
        wait_for(matches)
    except AssertionError:
        raise AssertionError(f"waited for {wanted} in {found}") from None
    return found[0]
