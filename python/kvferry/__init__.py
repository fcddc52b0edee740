"""The client of the kvferry sidecar, which moves KV-cache pages from prefill to decode engines."""

from kvferry import params
from kvferry.client.admin import status
from kvferry.client.errors import Error
from kvferry.client.events import BYPASS_REMOTE_PREFILL, EventBatch, Events, subscribe
from kvferry.client.finder import Finder, Found
from kvferry.client.layout import Group, Layer, Layout, Part, PoolLayout
from kvferry.client.outcome import Outcome, Released
from kvferry.client.pool import HostRegion
from kvferry.client.rank import Rank, attach
from kvferry.client.source import Source, new_source
from kvferry.client.ticket import Ticket, new_ticket
from kvferry.client.tokens import Digest, Tokens

__all__ = [
    "BYPASS_REMOTE_PREFILL",
    "Digest",
    "Error",
    "EventBatch",
    "Events",
    "Finder",
    "Found",
    "Group",
    "HostRegion",
    "Layer",
    "Layout",
    "Outcome",
    "Part",
    "PoolLayout",
    "Rank",
    "Released",
    "Source",
    "Ticket",
    "Tokens",
    "attach",
    "new_source",
    "new_ticket",
    "params",
    "status",
    "subscribe",
]
