"""Real sidecars and ranks for tests, on loopback or in network namespaces of their own."""

from harness.cluster import Cluster, Handoff
from harness.pages import CANARY, SMALL, cells, fill, scattered
from harness.proxy import Proxy
from harness.sidecar import BINARY, ROOT, Sidecar, free_port, wait_for

__all__ = [
    "BINARY",
    "CANARY",
    "ROOT",
    "SMALL",
    "Cluster",
    "Handoff",
    "Proxy",
    "Sidecar",
    "cells",
    "fill",
    "free_port",
    "scattered",
    "wait_for",
]
