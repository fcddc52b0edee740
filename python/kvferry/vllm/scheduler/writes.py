"""Which loads may begin while the device is still at work on earlier steps.

A vLLM that knows ``has_unordered_loads`` hands out no block that a forward pass or a drafter may
still write. That leaves the blocks that it zeroes or copies into, which each step names.
"""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import Any

from kvferry.vllm.commands import Command, Fetch, Load


class Writes:
    def __init__(self, steps_in_flight: int) -> None:
        #: What this step and those that may still be running write, outside their forward passes.
        self._recent: deque[set[int]] = deque([set()], maxlen=steps_in_flight + 1)

    def hasten(self, output: Any, commands: list[Command]) -> list[Command]:
        """Call with each step. Returns its commands, with those marked that need not wait."""
        self._recent[-1].update(output.new_block_ids_to_zero or ())
        self._recent[-1].update(copy.dst_block_id for copy in output.kv_cache_block_copies or ())
        commands = [self._hasten(command) for command in commands]
        # The end of a step with no tokens says nothing of the device, so it joins the next.
        if output.total_num_scheduled_tokens:
            self._recent.append(set())
        return commands

    def _hasten(self, command: Command) -> Command:
        if isinstance(command, Load | Fetch) and all(
            written.isdisjoint(blocks) for written in self._recent for blocks in command.blocks
        ):
            return replace(command, waits=False)
        return command
