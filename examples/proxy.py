"""An OpenAI-style proxy for a chain of vLLM engines: encode (optional), prefill and decode.

docs/guides/routers.md has the commands that start them.
"""

from __future__ import annotations

import argparse
import asyncio
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from aiohttp import web

import kvferry
from kvferry import params

logger = logging.getLogger("proxy")

Json = dict[str, Any]
MAX_BODY_BYTES = 64 << 20


@dataclass
class Refused(Exception):
    """An engine's own error, which the client gets as it is."""

    response: web.Response


@dataclass
class Proxy:
    encode: str | None
    prefill: str
    decode: str
    socket: str
    overlap: bool
    #: Prefill's, as of its last reply.
    identity: Json | None = None
    session: aiohttp.ClientSession = field(init=False)

    async def lifetime(self, _: web.Application) -> AsyncIterator[None]:
        # An answer may stream for any length of time.
        timeout = aiohttp.ClientTimeout(sock_connect=10)
        unlimited = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(timeout=timeout, connector=unlimited) as self.session:
            yield

    async def serve(self, request: web.Request) -> web.StreamResponse:
        try:
            body = await request.json()
        except ValueError:
            body = None
        if not isinstance(body, dict):
            return error(400, "the body must be a JSON object")
        try:
            if params.is_bypassed(body):
                return await self.answer(request, params.bypass(body))
            return await self.hand_off(request, body)
        except Refused as refusal:
            return refusal.response
        except aiohttp.ClientError as cause:
            return error(502, f"an engine did not answer: {cause}")

    async def hand_off(self, request: web.Request, body: Json) -> web.StreamResponse:
        short, encoded = params.for_prefill(body), {}
        if self.encode and has_media(body):
            reply = await self.ask(self.encode, request, short | {"kv_transfer_params": None})
            encoded["ec_transfer_params"] = reply.get("ec_transfer_params")
        if self.overlap and self.identity:
            short, long = params.for_both(body, self.identity)
            return await self.at_once(request, short | encoded, long)
        reply = await self.ask_prefill(request, short | encoded)
        answered = False
        try:
            response = await self.answer(request, params.for_decode(body, reply))
            answered = response.status == 200
            return response
        finally:
            # Decode may never have seen the ticket. If it has, a second release does no harm.
            if not answered:
                asyncio.get_running_loop().run_in_executor(None, self.release, reply)

    async def at_once(self, request: web.Request, short: Json, long: Json) -> web.StreamResponse:
        """Starts both engines. Hanging up on one aborts it, which ends its side of the handoff."""
        prefill = asyncio.ensure_future(self.ask_prefill(request, short))
        decode = asyncio.ensure_future(self.post(self.decode, request, long))
        try:
            await asyncio.wait([prefill, decode], return_when=asyncio.FIRST_COMPLETED)
            if prefill.done():
                # Raises prefill's refusal, of which decode would hear nothing.
                prefill.result()
            return await relay(request, await decode)
        finally:
            for task in (prefill, decode):
                task.cancel()
            first, reply = await asyncio.gather(prefill, decode, return_exceptions=True)
            if isinstance(first, BaseException):
                # Prefill may have restarted under another id. The next request finds out.
                self.identity = None
            if isinstance(reply, aiohttp.ClientResponse):
                reply.close()

    async def ask_prefill(self, request: web.Request, body: Json) -> Json:
        reply = await self.ask(self.prefill, request, body)
        self.identity = params.identity_of(reply) or self.identity
        return reply

    def release(self, reply: Json) -> None:
        try:
            params.release(self.socket, reply)
        except kvferry.Error as cause:
            logger.warning("prefill's blocks stay pinned until their lease expires: %s", cause)

    def post(self, engine: str, request: web.Request, body: Json) -> Any:
        names = [name for name in ("Authorization", "X-Request-Id") if name in request.headers]
        headers = {name: request.headers[name] for name in names}
        return self.session.post(engine + request.path, json=body, headers=headers)

    async def ask(self, engine: str, request: web.Request, body: Json) -> Json:
        async with self.post(engine, request, body) as reply:
            if reply.status != 200:
                data, kind = await reply.read(), reply.content_type
                raise Refused(web.Response(status=reply.status, body=data, content_type=kind))
            return dict(await reply.json())

    async def answer(self, request: web.Request, body: Json) -> web.StreamResponse:
        async with self.post(self.decode, request, body) as reply:
            return await relay(request, reply)


async def relay(request: web.Request, reply: aiohttp.ClientResponse) -> web.StreamResponse:
    """Passes decode's reply on, piece by piece as it comes."""
    response = web.StreamResponse(status=reply.status)
    response.content_type = reply.content_type
    await response.prepare(request)
    try:
        async for piece in reply.content.iter_any():
            await response.write(piece)
    except aiohttp.ClientError as cause:
        # The status has gone out, so only a broken connection can tell the client.
        raise ConnectionResetError("decode's reply broke off") from cause
    return response


def has_media(body: Json) -> bool:
    def dicts(value: object) -> list[Json]:
        return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []

    parts = [part for each in dicts(body.get("messages")) for part in dicts(each.get("content"))]
    return any(part.get("type") != "text" for part in parts)


def error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


async def health(_: web.Request) -> web.Response:
    return web.Response()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--encode", metavar="URL", help="the engine that encodes media")
    parser.add_argument("--prefill", metavar="URL", required=True)
    parser.add_argument("--decode", metavar="URL", required=True)
    parser.add_argument("--socket", required=True, help="any sidecar's, to release tickets")
    parser.add_argument("--overlap", action="store_true", help="start both engines at once")
    args = parser.parse_args()

    proxy = Proxy(args.encode, args.prefill, args.decode, args.socket, args.overlap)
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.cleanup_ctx.append(proxy.lifetime)
    app.router.add_get("/health", health)
    for path in ("/v1/completions", "/v1/chat/completions"):
        app.router.add_post(path, proxy.serve)
    # A client that hangs up then cancels its request on the engine too.
    web.run_app(app, host=args.host, port=args.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
