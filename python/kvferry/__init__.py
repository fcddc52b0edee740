"""The client of the kvferry sidecar, which moves KV-cache pages from prefill to decode engines."""

from kvferry.admin import status
from kvferry.errors import Error
from kvferry.layout import Group, Layer, Layout, Part, PoolLayout
from kvferry.outcome import Outcome, Released
from kvferry.pool import HostRegion
from kvferry.rank import Rank, attach
from kvferry.ticket import Ticket, new_ticket

__all__ = [
    "Error",
    "Group",
    "HostRegion",
    "Layer",
    "Layout",
    "Outcome",
    "Part",
    "PoolLayout",
    "Rank",
    "Released",
    "Ticket",
    "attach",
    "new_ticket",
    "status",
]
