"""The connector under a name that Dynamo's vLLM workers accept.

Dynamo picks its prefill-to-decode protocol by the connector's class name, and refuses names that it
does not know. The protocol of this one, to pass prefill's reply on unread, is kvferry's too.
"""

from kvferry.vllm.connector import KvFerryConnector


class NixlConnector(KvFerryConnector):
    """Not vLLM's class of this name: ``kv_connector_module_path`` takes precedence."""
