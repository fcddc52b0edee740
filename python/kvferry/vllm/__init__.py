"""The vLLM connector. Name it in ``--kv-transfer-config``; docs/vllm.md has the settings."""

from kvferry.vllm.connector import KvFerryConnector

__all__ = ["KvFerryConnector"]
