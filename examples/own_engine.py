"""The least that an engine of your own needs: prefill offers pages, and decode loads them.

    target/release/kvferry serve --socket /tmp/kvferry.sock --listen 127.0.0.1:7400 &
    .venv/bin/python examples/own_engine.py /tmp/kvferry.sock

Both engines are in this one process, and the "model" only stamps each cell with its token. In a
deployment each has a process and a sidecar of its own, and the ticket goes through a router.
"""

from __future__ import annotations

import json
import sys
import time

import kvferry

LAYOUT = kvferry.Layout(layers=4, heads=2, block_tokens=16, cell_bytes=256, format="bfloat16")
NUM_BLOCKS = 64


class Engine:
    def __init__(self, socket: str, name: str, role: str) -> None:
        self.name = name
        self.rank = kvferry.attach(
            socket,
            engine_id=name,
            role=role,
            model="toy-model",
            layout=LAYOUT,
            num_blocks=NUM_BLOCKS,
            on_load_failure="recompute",
        )
        self.free = list(range(NUM_BLOCKS))
        self.blocks: dict[str, list[int]] = {}

    def allocate(self, request_id: str, prompt: list[int]) -> list[int]:
        count = -(-len(prompt) // LAYOUT.block_tokens)
        self.blocks[request_id] = [self.free.pop() for _ in range(count)]
        return self.blocks[request_id]

    def compute(self, blocks: list[int], prompt: list[int], start: int) -> None:
        for position in range(start, len(prompt)):
            block, slot = divmod(position, LAYOUT.block_tokens)
            for layer in range(LAYOUT.layers):
                self.rank.layer(layer)[blocks[block], :, slot] = prompt[position] % 256

    def prefill(self, request_id: str, prompt: list[int]) -> kvferry.Ticket:
        blocks = self.allocate(request_id, prompt)
        self.compute(blocks, prompt, start=0)
        ticket = kvferry.new_ticket(self.name, [self.rank.address], len(prompt))
        self.rank.offer(request_id, ticket, blocks, prompt)
        return ticket

    def step(self) -> None:
        """Offered blocks may be used again only once their lease has ended."""
        for released in self.rank.poll_released():
            print(f"{self.name}: the lease of {released.request_id} ended as {released.cause}")
            self.free += self.blocks.pop(released.request_id)

    def decode(self, request_id: str, prompt: list[int], ticket: object) -> list[int]:
        """Returns the prompt as its cache holds it."""
        blocks = self.allocate(request_id, prompt)
        # A real engine goes on with other requests, and looks at future.done() in each step.
        outcome = self.rank.load(request_id, ticket, blocks, prompt).result()
        how = outcome.reason or f"over {outcome.transport}"
        print(f"{self.name}: {outcome.status} ({how}), {outcome.valid_tokens} tokens valid")
        self.compute(blocks, prompt, start=outcome.valid_tokens)
        return [int(cell) for cell in self.rank.layer(0)[blocks, 0, :, 0].flat][: len(prompt)]


def main(prefill_socket: str, decode_socket: str) -> None:
    prefill = Engine(prefill_socket, "prefill-0", "kv_producer")
    decode = Engine(decode_socket, "decode-0", "kv_consumer")
    prompt = list(range(100))
    ticket = json.loads(json.dumps(prefill.prefill("request-1", prompt)))
    assert decode.decode("request-1", prompt, ticket) == prompt
    # A ticket loads once. The second request gets the right cache all the same.
    assert decode.decode("request-2", prompt, ticket) == prompt
    while prefill.blocks:
        prefill.step()
        time.sleep(0.01)
    prefill.rank.close()
    decode.rank.close()


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(f"usage: {sys.argv[0]} SOCKET [DECODE_SOCKET]")
    main(sys.argv[1], sys.argv[-1])
