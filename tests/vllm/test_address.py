"""Which of a router's addresses an engine takes for its own."""

import socket

import pytest

from kvferry.vllm.scheduler import address


@pytest.mark.parametrize(
    ("where", "own"),
    [
        ("127.0.0.1:8100", True),
        ("[::1]:8100", True),
        ("localhost:8100@1", True),
        (f"{socket.gethostname()}.prefill.svc:8100", True),
        ("127.0.0.1:8101", False),
        ("prefill.svc:8100", False),
        ("prefill.svc", False),
        # An address kept for documentation. It is only compared, and nothing is sent to it.
        ("203.0.113.7:8100", False),
    ],
)
def test_an_address_is_its_own_only_with_its_host_and_its_port(where, own, monkeypatch):
    monkeypatch.setattr(address, "_served_ports", lambda: {8100})
    assert address.leads_only_here(f"___prefill_addr_{where}___decode_addr_d:1_{'0' * 32}") == own
