#!/usr/bin/env python3
"""Stands in for `vllm serve` in a pod: its command line, its routes, and its way with tickets.

The "model" fills each page with bytes that follow from the prompt, so decode can check them all.
Like vLLM, it answers with a ticket whatever becomes of the offer, and dies at once on SIGTERM.
"""

import argparse
import json
import os
import queue
import socket
import threading
import time
import uuid
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

import kvferry

LAYOUT = kvferry.Layout(layers=2, heads=2, block_tokens=16, cell_bytes=256, format="bfloat16")
NAME = socket.gethostname()
BLOCKS, BLOCKS_PER_PROMPT = 2048, 16
TOKENS = BLOCKS_PER_PROMPT * LAYOUT.block_tokens


class Engine:
    def __init__(self, model, config):
        extra = config.get("kv_connector_extra_config", {})
        self.rank = kvferry.attach(
            extra.get("socket") or os.environ["KVFERRY_SOCKET"],
            engine_id=NAME,
            role=config["kv_role"],
            model=model,
            layout=LAYOUT,
            num_blocks=BLOCKS,
            reuse=extra.get("reuse", False),
            timeout=60,
        )
        self.free, self.lent = queue.Queue(), {}
        self.lock, self.requests = threading.Lock(), 0
        for blocks in np.random.default_rng().permutation(BLOCKS).reshape(-1, BLOCKS_PER_PROMPT):
            self.free.put(blocks)
        threading.Thread(target=self.take_back, daemon=True).start()

    def count(self, change):
        with self.lock:
            self.requests += change
            self.rank.report_progress(self.requests)

    def take_back(self):
        while True:
            for released in self.rank.poll_released():
                self.free.put(self.lent.pop(released.request_id))
            time.sleep(0.1)

    def chat(self, request):
        """Serves the first blocks of a prompt by itself, with whatever it can fetch of them."""
        tokens, pages = self.compute(request["prompt"])
        count, blocks = request["blocks"], self.free.get()
        used, tokens = blocks[:count], tokens[: count * LAYOUT.block_tokens]
        outcome = self.rank.fetch(uuid.uuid4().hex, used, tokens).result()
        fetched, exact = outcome.valid_tokens // LAYOUT.block_tokens, True
        for index, page in enumerate(pages):
            layer = self.rank.layer(index)
            exact &= np.array_equal(layer[used[:fetched]], page[:fetched])
            layer[used[fetched:]] = page[fetched:count]
        self.rank.share(used, tokens)
        self.free.put(blocks)
        return {"fetched": fetched, "exact": exact, "pod": NAME}

    def compute(self, prompt):
        random = np.random.default_rng(zlib.crc32(prompt.encode()))
        tokens = random.integers(0, 50_000, TOKENS)
        shape = (LAYOUT.layers, BLOCKS_PER_PROMPT, *self.rank.layer(0).shape[1:])
        return tokens, random.integers(0, 256, shape, np.uint8)

    def complete(self, request):
        if "blocks" in request:
            return self.chat(request)
        tokens, pages = self.compute(request["prompt"])
        layers = [self.rank.layer(index) for index in range(LAYOUT.layers)]
        name, blocks = uuid.uuid4().hex, self.free.get()
        params = request["kv_transfer_params"]

        if params.get("do_remote_decode"):
            time.sleep(request.get("prefill_seconds", 0))
            for layer, page in zip(layers, pages, strict=True):
                layer[blocks] = page
            ticket = kvferry.new_ticket(NAME, [self.rank.address], TOKENS)
            self.lent[name] = blocks
            self.rank.offer(name, ticket, blocks, tokens)
            return {"kv_transfer_params": ticket, "pod": NAME}

        for layer in layers:
            layer[blocks] = 0
        outcome = self.rank.load(name, params, blocks, tokens).result()
        exact = np.array_equal([layer[blocks] for layer in layers], pages)
        self.free.put(blocks)
        told = ("status", "reason", "message", "transport")
        return {field: getattr(outcome, field) for field in told} | {"exact": exact}


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({})

    def do_POST(self):
        self.server.engine.count(1)
        try:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.reply(self.server.engine.complete(request))
        finally:
            self.server.engine.count(-1)

    def reply(self, body):
        text = json.dumps(body).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *_):
        pass


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("verb", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--port", type=int)
    parser.add_argument("--kv-transfer-config", type=json.loads)
    args = parser.parse_args()
    engine = Engine(args.model, args.kv_transfer_config)
    server = ThreadingHTTPServer(("", args.port), Routes)
    server.engine = engine
    server.serve_forever()


if __name__ == "__main__":
    main()
