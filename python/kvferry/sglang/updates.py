"""Naming an engine at its start, and again whenever its weights may have changed in place."""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from sglang.srt import runtime_context
from sglang.srt.managers import mm_schedule
from sglang.srt.managers.io_struct import AbortReq

from kvferry.client.rank import Rank
from kvferry.identity import DRAFTER, TARGET, Identity, Naming, Part
from kvferry.sglang.epochs import Epochs
from kvferry.sglang.identity import settings_of
from kvferry.sglang.loaded import Model
from kvferry.sglang.log import logger
from kvferry.sglang.settings import Settings
from kvferry.weights import Reading

#: With any of these, pages are kept where they outlive the engine or where others find them.
STORES = (
    "enable_hierarchical_cache",
    "enable_lmcache",
    "enable_unified_cache_external_linker",
    "disaggregation_decode_enable_offload_kvcache",
)
_LOCAL = "enable_dp_attention_local_control_broadcast"


class Updates:
    #: Set once it has attached as `identity`.
    rank: Rank

    def __init__(
        self,
        scheduler: Any,
        models: Sequence[Model],
        options: Mapping[str, Any],
        settings: Settings,
        gather: Callable[[Any, Any], list[Any]],
    ) -> None:
        """Every rank calls this together. ``models`` has the target, and then any drafters."""
        self._scheduler, self._models, self._options = scheduler, models, options
        self._gather = gather
        self._naming = Naming(settings.model, _dummy_name(options))
        self._in_session = False
        parallel = runtime_context.get_parallel()
        fields: list[tuple[str, str]] = []
        for index, model in enumerate(models):
            model.weights.start(models[0].weights if index else None)
            fields += settings_of(
                model, options, lambda own: gather(parallel.attn_tp_group.cpu_group, own), index > 0
            )
        parts = gather(parallel.world_group.cpu_group, Part(self._read(), fields))
        self._settings = sorted({one for part in parts for one in part.settings})
        #: For a pipeline stage that has no drafter of its own.
        self._drafters = [
            Part({DRAFTER: part.weights[DRAFTER]}, ())
            for part in parts
            if DRAFTER in part.weights and len(models) == 1
        ]
        lora = getattr(models[0].runner, "lora_manager", None)
        self.epochs = Epochs(lora.loras if lora else {}, secrets.token_hex(8))
        self._take(self._naming.identity(parts, _version()))

    @contextmanager
    def changing(self, is_update: bool) -> Iterator[None]:
        """Around an update, or a call that just might write to the weights, on every rank."""
        for model in self._models:
            model.weights.expect_change()
        try:
            yield
        finally:
            was_in_session = self._in_session
            self._in_session = self._scheduler.weight_updater._session is not None
            if not self._in_session:
                target = self._models[0].weights
                if was_in_session and self._options[_LOCAL] and not target.changed:
                    # A trainer has written to memory itself, maybe only to other replicas' experts.
                    target.edit()
                # Stages must keep equal caches, though a change may have touched only one.
                self._become(self._name(), always=is_update and self._options["pp_size"] > 1)
            elif not was_in_session:
                # SGLang may step between the parts of an update, on weights that have no name.
                passing = f"weights in an update {secrets.token_hex(8)}"
                self._become(Identity(passing, self.identity.settings))

    def edited(self, built: Any) -> None:
        for model in self._models:
            if model.weights.model is built:
                model.weights.edit()

    def version_changed(self) -> None:
        if not self._in_session:
            self._become(self._name())

    def _read(self) -> dict[str, Reading]:
        target, *drafters = (model.weights.read() for model in self._models)
        if not drafters:
            return {TARGET: target}
        drafter = dataclasses.replace(
            drafters[0],
            tensors=" and ".join(one.tensors for one in drafters),
            unseen=any(one.unseen for one in drafters),
            as_started=all(one.as_started for one in drafters),
            edited=any(one.edited for one in drafters),
            edits=sum(one.edits for one in drafters),
        )
        return {TARGET: target, DRAFTER: drafter}

    def _from_each(self, value: Any) -> list[Any]:
        """Stages and replicas get a request at different times, so they cannot wait for others."""
        parallel = runtime_context.get_parallel()
        group = parallel.attn_tp_group if self._options[_LOCAL] else parallel.tp_group
        return self._gather(group.cpu_group, value)

    def _name(self) -> Identity:
        first, *parts = self._from_each(Part(self._read(), ()))
        first = dataclasses.replace(first, settings=self._settings)
        return self._naming.identity([first, *parts, *self._drafters], _version())

    def _become(self, identity: Identity, always: bool = False) -> None:
        if identity == self.identity and not always:
            return
        self.epochs.advance()
        if mm_schedule.embedding_cache is not None:
            mm_schedule.embedding_cache.clear()
        if self._options["disaggregation_mode"] == "prefill":
            # None can be handed off any more, and each would add to the last epoch's pages.
            self._scheduler.abort_request(AbortReq(rid="", abort_all=True))
        self._take(identity)
        logger.info("kvferry: the weights are now %r", identity.model)
        # The first rank answers for all, and a request may follow at once.
        if not all(self._from_each(self.rank.rename(identity.model, identity.settings))):
            logger.warning("kvferry: a sidecar is away; its ranks attach when it is back")

    def _take(self, identity: Identity) -> None:
        self.identity = identity
        if any(self._options.get(name) for name in STORES):
            self.epochs.share_as(identity)
        if identity.is_alone:
            logger.warning(
                "kvferry: this engine matches no other, because some of its weights have no name. "
                "If --load-format shows no tensors, name them with SGLANG_KVFERRY_MODEL. If they "
                "were edited in place, give them a new version with /update_weight_version"
            )


def _version() -> str | None:
    version: str | None = runtime_context.get_serving().weight_version
    return version


def _dummy_name(options: Mapping[str, Any]) -> str | None:
    """Each rank makes up its own share from one seed, so the whole depends on how it is cut."""
    if {options["load_format"], options["speculative_draft_load_format"] or "dummy"} != {"dummy"}:
        return None
    parallel = runtime_context.get_parallel()
    sizes = f"TP {parallel.tp_size}, attention TP {parallel.attn_tp_size}, EP {options['ep_size']}"
    return f"dummy weights on {options['device']} at {sizes} and PP {parallel.pp_size}"
