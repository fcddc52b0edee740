"""What any engine's adapter needs: a check of its version, its weights' name, its KV events."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import pkgutil
import re
from collections.abc import Iterable
from dataclasses import dataclass

from kvferry.client import checkpoint
from kvferry.client.errors import Error
from kvferry.client.events import Events

_TCP = re.compile(r"(tcp://.+:)([0-9]{1,5})")
_MAX_PATH_BYTES = 107


@dataclass(frozen=True)
class Versions:
    """The range of an engine's versions that an adapter is tested with. "0.35" covers 0.35.2."""

    engine: str
    oldest: str
    newest: str

    def warn_if_untested(self, version: str, logger: logging.Logger) -> None:
        found, oldest, newest = map(_numbers, (version, self.oldest, self.newest))
        if not (oldest <= found and found[: len(newest)] <= newest):
            logger.warning(
                "kvferry: %s %s is outside the tested range, %s to %s",
                self.engine,
                version,
                self.oldest,
                self.newest,
            )

    def require(self, version: str, hooks: Iterable[str]) -> None:
        """Refuses an engine that lacks one of ``hooks``, each written ``module:Class.method``."""
        if missing := [hook.partition(":")[2] for hook in hooks if not _exists(hook)]:
            raise self.lacks(version, missing)

    def lacks(self, version: str, names: Iterable[str]) -> Error:
        return Error(
            f"kvferry needs {', '.join(names)}, which {self.engine} {version} lacks; "
            f"install a version from {self.oldest} to {self.newest}"
        )


def _numbers(version: str) -> tuple[int, ...]:
    release = re.match(r"[0-9]+(\.[0-9]+)*", version)
    return tuple(map(int, release[0].split("."))) if release else ()


def _exists(hook: str) -> bool:
    try:
        pkgutil.resolve_name(hook)
    except (ImportError, AttributeError):
        return False
    return True


def name_weights(source: str, revision: str | None, quantization: str | None, rope: object) -> str:
    """A ``model`` for an engine that has loaded the checkpoint in the folder ``source``.

    A checkpoint is known by its tensors. Any other source is taken for a name of the weights.
    """
    digests = checkpoint.read_folder(source) if os.path.isdir(source) else None
    if digests:
        name = checkpoint.name_of(digests)
    else:
        name = f"{source}@{revision}" if revision else source
    if quantization:
        name += f" {quantization}"
    if rope:
        described = json.dumps(rope, sort_keys=True, default=str).encode()
        name += f" rope={hashlib.sha256(described).hexdigest()[:8]}"
    return name


def relayed_events(
    socket: str, publish: str, replay: str | None, topic: str, dp_rank: int
) -> Events:
    """A relay whose source is a pair of private sockets, beside the sidecar's, for the engine."""
    # Named after what no two live engines share, so that a restart reuses the files.
    if publish.startswith(">"):
        # All engines and ranks connect to the one subscriber, which knows them by their topics.
        own = f"{publish} {topic} {dp_rank}"
    else:
        own = publish = _for_rank(publish, dp_rank)
    name = hashlib.sha256(f"{socket} {own}".encode()).hexdigest()[:8]
    path = os.path.join(os.path.dirname(os.path.abspath(socket)), name)
    if len(os.fsencode(path + ".ev")) > _MAX_PATH_BYTES:
        raise Error(f"{path}.ev is too long for a socket; put the sidecar's in a shorter folder")
    return Events(
        source=f"ipc://{path}.ev",
        source_replay=f"ipc://{path}.re",
        publish=publish,
        replay=_for_rank(replay, dp_rank) if replay else None,
        topic=topic,
    )


def _for_rank(endpoint: str, dp_rank: int) -> str:
    """Each data-parallel rank takes the next port, as with the engines' own publishers."""
    if tcp := _TCP.fullmatch(endpoint):
        return f"{tcp[1]}{int(tcp[2]) + dp_rank}"
    return f"{endpoint}_dp{dp_rank}" if dp_rank else endpoint
