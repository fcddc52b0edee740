"""A worker's loads and leases reach vLLM's log line and its Prometheus metrics."""

import pickle

import msgspec
import prometheus_client
from rig.transfers import transfers
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorLogging,
    KVConnectorProm,
)

import kvferry
from harness import wait_for
from kvferry.vllm.commands import Load, Offer, Prompt


def test_outcomes_pass_through_vllms_own_reporters(cluster):
    prompt, blocks = Prompt(range(64), b""), [[4, 5, 6, 7]]
    ranks = cluster.pair("local")
    producer, consumer = map(transfers, ranks)
    ticket = kvferry.new_ticket(ranks[0].engine_id, [ranks[0].address], 64)
    producer.submit([Offer("r", ticket, prompt, blocks)])
    for _ in range(2):
        consumer.submit([Load("r", ticket, prompt, blocks, 16)])
        wait_for(lambda: consumer.poll().received)
    wait_for(lambda: producer.poll().released)

    # As they travel: pickled from the workers, then packed to the API server.
    first, second = (pickle.loads(pickle.dumps(w.stats.take())) for w in (producer, consumer))
    data = msgspec.msgpack.decode(msgspec.msgpack.encode(first.aggregate(second).to_dict()))
    assert consumer.stats.take() is None

    class Config:
        kv_transfer_config = KVTransferConfig(
            kv_connector="KvFerryConnector",
            kv_connector_module_path="kvferry.vllm",
            kv_role="kv_consumer",
        )

    KVConnectorProm(Config, ["engine"], {0: ["0"]}).observe(data)
    for name, labels, value in [
        ("loads_total", {"status": "loaded", "reason": "none"}, 1),
        ("loads_total", {"status": "recompute", "reason": "lease_gone"}, 1),
        ("tokens_total", {"fate": "loaded"}, 48),
        ("tokens_total", {"fate": "recompute"}, 48),
        ("leases_total", {"cause": "loaded"}, 1),
        ("load_seconds_count", {}, 1),
    ]:
        sample = prometheus_client.REGISTRY.get_sample_value
        assert sample(f"vllm:kvferry_{name}", {"engine": "0", **labels}) == value

    lines, logging = [], KVConnectorLogging(Config.kv_transfer_config)
    logging.observe(data)
    logging.log(lambda text, summary: lines.append(text % summary))
    assert "loads/recompute/lease_gone=1" in lines[0] and "median load ms=" in lines[0]
