"""The reward `reasoning_gym`: the scorer of each row's own dataset.

Many of those give the answer to `eval` or to SymPy's parser, which runs it as code. A list of them
could miss one in the library's next version, so all run in the sandbox, in a fork for each answer.
"""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from grpojax.config.sections import RewardConfig
from grpojax.errors import Refusal
from grpojax.rewards.answers import final_part, last_boxed
from grpojax.rewards.conventions import Item, Position, Reward
from grpojax.rewards.output import RewardOutput
from grpojax.runtime.awaiting import awaited
from grpojax.runtime.plain_data import as_json
from grpojax.sandbox import Sandbox, SandboxBroken, Stopped
from grpojax.types import Row

_SECONDS = 10
log = logging.getLogger(__name__)


class GymReward(Reward):
    """An answer that passes the sandbox's limits scores 0. A broken sandbox gives no score."""

    is_needed = True

    def __init__(self, config: RewardConfig) -> None:
        super().__init__(config.model_copy(update={"workers": "auto"}), lambda: None)
        if not find_spec("reasoning_gym"):
            raise Refusal("rewards: reasoning_gym needs the `reasoning-gym` extra.")
        self._sandbox = Sandbox(Path(__file__).with_name("gym_inside.py").read_text())
        self._cores = asyncio.Semaphore(os.cpu_count() or 1)

    def check(self, rows: Sequence[Row], has_instances: bool = False) -> None:
        """Refuse rows that are not the library's, and try the first of each dataset."""
        super().check(rows)
        firsts: dict[str, Row] = {}
        for row in rows:
            metadata = row.columns.get("metadata")
            if not (isinstance(metadata, Mapping) and "source_dataset" in metadata):
                raise Refusal(
                    f"{row.origin}: the reasoning_gym reward needs that library's `metadata`. To "
                    "keep it to some rows of a mixture, give it `sources`."
                )
            firsts.setdefault(str(metadata["source_dataset"]), row)
        for row in firsts.values():
            if isinstance(problem := awaited([self._reply(row, "")])[0], str):
                raise Refusal(f"{row.origin}: reasoning-gym cannot score this row: {problem}")

    def __call__(self, items: Sequence[Item], position: Position) -> RewardOutput:
        """Score each completion's final answer."""
        scores = awaited([self._score(row, episode.last_turn) for row, episode in items])
        if lost := scores.count(None):
            log.warning("%s: the sandbox broke, so %d answers have no score.", self.name, lost)
        return RewardOutput(scores, [{} for _ in items])

    def close(self) -> None:
        """End the sandbox."""
        self._sandbox.close()

    async def _score(self, row: Row, text: str) -> float | None:
        answer = final_part(text)
        box = last_boxed(answer)
        reply = await self._reply(row, (box.text if box else answer).strip())
        if reply is None:
            return None
        return reply if isinstance(reply, float) and 0 <= reply <= 1 else 0.0

    async def _reply(self, row: Row, answer: str) -> Any:
        try:
            async with self._cores:
                with await self._sandbox.start() as process:
                    order = {"entry": as_json(row.columns), "answer": answer}
                    return await process.exchange(order, _SECONDS) or 0.0  # Never None.
        except Stopped:
            return 0.0
        except SandboxBroken:
            return None
