"""vLLM's own scheduler and both halves of the connector, around a stand-in for the model.

The forward pass writes each token's id into its slot, and sampling first checks every slot. It
needs no kernel, so it runs on a vLLM that has no build for CPU. With reuse, it also checks that no
block is written while it is shared.
"""

import itertools
from collections import Counter, deque
from types import SimpleNamespace

import torch
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as interface
from vllm.v1 import outputs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from vllm import SamplingParams

BLOCK, RING, WINDOW = 16, 8, 32
NEWEST = hasattr(interface, "KVCacheGroup")
_LAYERS = {"full": "model.layers.0.self_attn.attn", "ring": "model.layers.1.indexer.ring"}
# A window that the prefix cache does not keep, as DeepSeek V4.1 has.
_LAYERS["replayed"] = "model.layers.1.self_attn.attn"
_LAYERS["window"] = "model.layers.1.window.attn"
# A DFlash drafter's window, of which only the tail of each chunk has blocks.
_LAYERS["drafted"] = "model.layers.1.draft.attn"
_names = itertools.count()


def answer(prompt, count):
    """What the stand-in generates."""
    return [3 + (prompt[-1] + 7 * n) % 500 for n in range(count)]


def _group(kind):
    size = RING if kind == "ring" else BLOCK
    shape = {"block_size": size, "num_kv_heads": 1, "head_size": BLOCK // size}
    shape["dtype"] = torch.float32
    window = {"sliding_window": WINDOW}
    window |= {"bounded_replay": True} if kind == "replayed" else {}
    if kind == "drafted":
        layer = managers.DFlashSlidingWindowManager.layer_config(
            interface.AttentionSpec(**shape), sliding_window=WINDOW, num_speculative_tokens=2
        )
        return interface.KVCacheGroup.from_layers({_LAYERS[kind]: layer})
    if kind in ("window", "replayed") and NEWEST:
        layer = managers.SlidingWindowManager.layer_config(
            interface.AttentionSpec(**shape), **window
        )
        return interface.KVCacheGroup.from_layers({_LAYERS[kind]: layer})
    if kind in ("window", "replayed"):
        spec = interface.SlidingWindowMLASpec(**shape, **window)
        return interface.KVCacheGroupSpec([_LAYERS[kind]], spec)
    if NEWEST:
        manager = (
            managers.CircularBufferManager if kind == "ring" else managers.FullAttentionManager
        )
        layer = manager.layer_config(interface.AttentionSpec(**shape))
        return interface.KVCacheGroup.from_layers({_LAYERS[kind]: layer})
    spec = interface.CircularBufferSpec if kind == "ring" else interface.FullAttentionSpec
    return interface.KVCacheGroupSpec([_LAYERS[kind]], spec(**shape))


def _join_a_world_of_one(store):
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        parallel_state.initialize_model_parallel(backend="gloo")


class Stepped:
    def __init__(self, model, transfer, blocks=32, kinds=("full",), lookahead=0, chunk=48, **flags):
        """``lookahead`` is what vLLM reckons for an MTP drafter with that many modules."""
        config = EngineArgs(
            str(model),
            skip_tokenizer_init=True,
            enforce_eager=True,
            block_size=BLOCK,
            max_model_len=256,
            max_num_batched_tokens=chunk,
            max_num_seqs=8,
            async_scheduling=True,
            kv_transfer_config=KVTransferConfig(**transfer),
            **flags,
        ).create_engine_config()
        if lookahead:
            changed = {"num_prefill_lookahead_tokens": lookahead}
            config.__class__ = type("Drafting", (type(config),), changed)
        config.cache_config.num_gpu_blocks = blocks + 1
        self.kinds, self.caches, tensors = kinds, {}, []
        backend = SimpleNamespace(get_name=lambda: "STAND_IN")
        for kind in kinds:
            name, size = _LAYERS[kind], RING if kind == "ring" else BLOCK
            cache = self.caches[name] = torch.zeros(blocks + 1, 1, size, 2 * BLOCK // size)
            tensors.append(interface.KVCacheTensor(cache.nbytes, [name], 0, cache[0].nbytes))
            layer = SimpleNamespace(get_attn_backend=lambda: backend)
            config.compilation_config.static_forward_context[name] = layer
        layout = interface.KVCacheConfig(blocks + 1, tensors, [_group(kind) for kind in kinds])
        layout.prefix_cache_retention_interval = config.cache_config.prefix_cache_retention_interval
        self._start(model, config, layout, layout)

    def _start(self, folder, config, layout, workers_layout, block=BLOCK, hashed=BLOCK):
        with set_current_vllm_config(config):
            _join_a_world_of_one(folder / "store")
            self.worker = KVConnectorFactory.create_connector(
                config, KVConnectorRole.WORKER, workers_layout
            )
            self.worker.register_kv_caches(self.caches)
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            config, layout, StructuredOutputManager(config), block, hashed
        )
        if handshake := self.worker.get_handshake_metadata():
            self.scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): handshake})
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(hashed, sha256)
        self._in_flight = deque()
        #: By request id: its last output, and how many of its prompt's tokens were computed here.
        self.ended, self.computed = {}, Counter()
        self.stats = Counter()
        #: The blocks that have been shared, and not evicted since.
        self.shared = set()
        (self.connector,) = getattr(self.worker, "sub_connectors", [self.worker])
        self.rank = self.connector._worker.rank
        self._before("share", lambda blocks, *_, **__: self.shared.update(*blocks))
        self._before("evict", self.shared.difference_update)
        self._before("evict_all", self.shared.clear)
        self._before("load", self._check_lent)
        self._before("fetch", self._check_lent)

    def _before(self, name, listener):
        method = getattr(self.rank, name)

        def watched(*arguments, **keywords):
            listener(*arguments, **keywords)
            return method(*arguments, **keywords)

        setattr(self.rank, name, watched)

    def _check_lent(self, name, *_, **__):
        table = self.scheduler.kv_cache_manager.get_blocks(name).blocks[0]
        assert self.shared.isdisjoint(one.block_id for one in table if one.block_hash is None)

    def close(self):
        self.scheduler.connector.shutdown()
        self.worker.shutdown()

    def add(self, prompt, params=None, max_tokens=1, rejected=False, sampling=None, **fields):
        name = f"request-{next(_names)}"
        extra = {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra, **(sampling or {}))
        fields |= {"block_hasher": self._hasher, "abort_immediately": rejected}
        self.scheduler.add_request(Request(name, list(prompt), sampling, None, **fields))
        return name

    def step(self):
        """As with asynchronous scheduling, a step's output is taken after the next has begun."""
        if scheduled := self.scheduler.has_requests():
            self.run(self.scheduler.schedule())
        if len(self._in_flight) > (1 if scheduled else 0):
            for batch in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
                self.ended |= {one.request_id: one for one in batch.outputs if one.finished}

    def run(self, step):
        self._in_flight.append((step, self._execute(step)))

    def idle(self):
        return not (self._in_flight or self.scheduler.has_requests())

    def pinned(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def _execute(self, step):
        worker, names = self.worker, list(step.num_scheduled_tokens)
        worker.handle_preemptions(step.kv_connector_metadata)
        worker.bind_connector_metadata(step.kv_connector_metadata)
        sampled = self._forward_all(step)
        results = worker.get_transfer_results(step.finished_req_ids)
        transfers = outputs.KVConnectorOutput(
            finished_sending=results.finished_sending,
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            invalid_block_ids=worker.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=worker.build_connector_worker_meta(),
        )
        if stats := worker.get_kv_connector_stats():
            counts = (
                stats.data["KvFerryConnector"].data
                if "KvFerryConnector" in stats.data
                else stats.data
            )
            self.stats.update({key: n for key, n in counts.items() if key != "seconds"})
        worker.clear_connector_metadata()
        index = {} if NEWEST else {"req_id_to_index": {name: n for n, name in enumerate(names)}}
        return outputs.ModelRunnerOutput(
            req_ids=names, sampled_token_ids=sampled, kv_connector_output=transfers, **index
        )

    def _forward_all(self, step):
        return [self._forward(name, count) for name, count in step.num_scheduled_tokens.items()]

    def _forward(self, name, count):
        request = self.scheduler.requests[name]
        end, prompt = request.num_computed_tokens, list(request.prompt_token_ids)
        new = range(end - count, end)
        self.computed[name] += len(range(new.start, min(end, len(prompt))))
        tokens = prompt + answer(prompt, end + 1 - len(prompt))
        tables = self.scheduler.kv_cache_manager.get_block_ids(name)
        for kind, table in zip(self.kinds, tables, strict=True):
            cache, ring = self.caches[_LAYERS[kind]], kind == "ring"

            def slot(at, cache=cache, table=table, ring=ring):
                return (
                    cache[table[0], 0, at % RING]
                    if ring
                    else cache[table[at // BLOCK], 0, at % BLOCK]
                )

            for at in new:
                assert ring or table[at // BLOCK] not in self.shared
                slot(at).fill_(tokens[at])
            if new:
                # A ring holds the group of tokens that is still open.
                first = (new.stop - 1) // RING * RING if ring else 0
                if kind == "window":
                    first = max(0, new.start + 1 - WINDOW)
                if kind == "replayed":
                    first = max(request.replay_start, new.start + 1 - WINDOW)
                if kind == "drafted":
                    # The drafter reads once the prompt has ended, for the position after it.
                    first = max(0, new.stop + 1 - WINDOW) if end >= len(prompt) else new.stop
                    assert all(table[at // BLOCK] for at in range(first, new.stop))
                kept = range(first, new.stop)
                assert [int(slot(at)[0]) for at in kept] == [tokens[at] for at in kept], kind
        return [] if request.is_prefill_chunk else [tokens[end]]
