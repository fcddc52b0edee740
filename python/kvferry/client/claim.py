"""What a rank keeps of a hold, a lease or a load, so that it can tell the next sidecar."""

from __future__ import annotations

from dataclasses import dataclass

from kvferry.client.ids import TokenIds
from kvferry.client.message import Message
from kvferry.client.ticket import encode_ticket, ticket_tokens
from kvferry.client.tokens import Digest, name_prompt
from kvferry.v1 import worker_pb2 as pb


@dataclass
class Claim:
    """An encoded ticket, and the digest of a prompt that is long enough for it."""

    ticket: bytes
    digest: Digest | None

    @classmethod
    def of(cls, ticket: object, token_ids: TokenIds | Digest | None, context: bytes) -> Claim:
        digest = None
        if token_ids is not None:
            _, digest = name_prompt(token_ids, ticket_tokens(ticket), context)
        return cls(encode_ticket(ticket), digest)

    def hold(self, request_id: str) -> Message:
        hold = pb.WorkerMessage(hold=pb.Hold(request_id=request_id, ticket=self.ticket))
        return Message(hold).with_digest("hold.digest", self.digest)

    def release(self) -> Message:
        release = pb.WorkerMessage(release=pb.Release(ticket=self.ticket))
        return Message(release).with_digest("release.digest", self.digest)

    def shrink(self) -> None:
        """Call before it waits for the next sidecar, or it would keep its whole prompt."""
        if self.digest is not None:
            self.digest.compute()
