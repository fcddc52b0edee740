"""Takes each of a worker's hooks to the parts that act: transfers, shares, identity and sleep."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from kvferry import tensors
from kvferry.vllm import patches
from kvferry.vllm.groups import Caches
from kvferry.vllm.messages import Report, Step
from kvferry.vllm.patches import Patch, Watch
from kvferry.vllm.settings import Settings
from kvferry.vllm.versions import require_worker_hooks
from kvferry.vllm.worker import loaded
from kvferry.vllm.worker.attach import attach_worker
from kvferry.vllm.worker.identity import Follower
from kvferry.vllm.worker.shares import Shares
from kvferry.vllm.worker.sleep import Sleeper
from kvferry.vllm.worker.transfers import Ends, Transfers

_NOTHING = Report()


class WorkerHalf:
    def __init__(
        self,
        vllm_config: Any,
        kv_cache_config: Any,
        settings: Settings,
        caches: Caches,
        kv_caches: Mapping[str, torch.Tensor],
    ) -> None:
        require_worker_hooks()
        patches.require(patches.Need.WORKER)
        self._watch = Watch()
        self._follower = follower = Follower(vllm_config, settings)
        made = attach_worker(vllm_config, kv_cache_config, settings, caches, kv_caches, follower)
        self.rank, self.attached = made.rank, made.handshake
        follower.follow(self.rank, self._watch)
        fence = partial(tensors.fence, made.device)
        self.transfers = Transfers(self.rank, caches, made.sources, fence, follower, made.is_first)
        self._shares = None
        if settings.reuse:
            self._shares = Shares(self.rank, made.sources, fence, follower.computed)
            self._evict_before_the_runner_writes()
        self.sleeper = Sleeper(self.rank, settings.attach_timeout, follower, self._shares)
        self.sleeper.follow(self._watch, pages_go=made.device.type == "cuda")
        self._invalid_blocks: set[int] = set()
        self._report = Report()

    def close(self) -> None:
        self._watch.close()
        self._follower.close()
        self.rank.close()

    def evict(self, metadata: object) -> None:
        """A step begins. From the model runner, this may be the metadata of a MultiConnector."""
        if not isinstance(metadata, Step):
            if isinstance(children := getattr(metadata, "metadata", None), tuple):
                for child in children:
                    self.evict(child)
        elif self._shares is not None:
            self._shares.apply(metadata.changes)

    def begin(self, step: Step) -> None:
        self.transfers.submit(step.commands, step.number, step.requests)
        if self._shares is not None:
            self._shares.run_ready()

    def poll(self) -> Ends:
        ends = self.transfers.poll()
        if self._shares is not None:
            self._shares.run_ready()
        self._invalid_blocks |= ends.invalid_blocks
        self._report.grown += ends.grown
        self._report.kept += ends.kept.items()
        return ends

    def take_invalid_blocks(self) -> set[int]:
        invalid, self._invalid_blocks = self._invalid_blocks, set()
        return invalid

    def take_report(self) -> Report | None:
        report, self._report = self._report, Report()
        report.shares_wait = self._shares is not None and self._shares.busy
        report.has_news = self._follower.has_news
        return None if report == _NOTHING else report

    def _evict_before_the_runner_writes(self) -> None:
        """Most runners zero and copy into new blocks before they call `handle_preemptions`."""
        runner = loaded.worker and loaded.worker.model_runner
        hooks = getattr(runner, "kv_connector", None)
        # From vLLM 0.36, a GPU's runner has an object for its hooks that calls that one first.
        if runner is not None and not hasattr(hooks, "handle_preemptions"):

            def executing(scheduler_output: Any, *_: object, **__: object) -> None:
                self.evict(getattr(scheduler_output, "kv_connector_metadata", None))

            self._watch.before(Patch.EXECUTE, executing, on=runner)
