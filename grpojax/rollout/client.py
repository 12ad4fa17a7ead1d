"""One episode's handle on the sampler."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from grpojax.engines.engine import SamplingSettings
from grpojax.engines.stop_strings import StopStrings
from grpojax.environments.call_log import CallLog
from grpojax.model_input import ModelInput, moved
from grpojax.rollout.sampler import Key, Sampler
from grpojax.types import Branch, Completion, Episode


@dataclass(frozen=True)
class Service:
    """What the clients of some rounds share. The model can read so many `positions`."""

    sampler: Sampler
    sampling: SamplingSettings
    positions: int
    tokenizer: Tokenizer


class Turn(NamedTuple):
    """What the model said. It lies in the client's branch of that number, and ends at `end`."""

    ids: np.ndarray
    finish_reason: str
    branch: int
    end: int
    key: Key


class Client:
    """Samples an agent's turns, on the episodes' loop, and keeps them as branches.

    A turn is appended to the latest branch that its prompt extends, or else opens a new one. If P
    gave A, then the prompt PAT continues that branch, and a summary S in its place opens a second.
    So does PU: it shares P, and begins with U as context. Each token is sampled in just one.

    An episode that is `resumed` has its agent run again from the start. A turn whose prompt is
    what it was then is answered from the stored branches, until those run out.

    `number` names it to the sampler. `epoch` is the engine's at its first turn, or before that.
    """

    def __init__(
        self, service: Service, number: int, key: Key, resumed: Episode | None = None
    ) -> None:
        self.branches: list[Branch] = []
        self.turns = 0
        self.log, self.is_closed = CallLog(resumed.call_log if resumed else ()), False
        self.epoch = resumed.engine_epoch if resumed else service.sampler.epoch
        self._service, self._number, self._key = service, number, key
        self._stored = resumed.branches if resumed else ()
        self._unplayed = resumed.own_tokens if resumed else 0
        self._under_way: dict[int, tuple[asyncio.Task[Turn], Branch]] = {}
        self._has_epoch = self._unplayed > 0

    @property
    def longest_context(self) -> int:
        """The most tokens that any branch can have, with its prompt."""
        sampling = self._service.sampling
        return min(sampling.prompt_tokens + sampling.max_new_tokens, self._service.positions)

    def room(self, prompt: ModelInput) -> int:
        """Count the tokens that a turn may have after this prompt."""
        end = len(self._start_of(prompt)) + self._service.sampling.max_new_tokens
        return min(end, self._service.positions) - len(prompt)

    def generate(
        self,
        prompt: ModelInput,
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        is_in_order: bool = True,
    ) -> asyncio.Task[Turn]:
        """Begin a turn, for which there must be `room`.

        Its seed comes from its number if turns come in a fixed order, and else from its prompt.
        """
        key, room = self._key._replace(turn=self.turns), self.room(prompt)
        if not is_in_order:
            key = self._key._replace(name=self.log.next_name(sha256(prompt.key).hexdigest()[:16]))
        number, room = self._branch_for(prompt), min(max_tokens or room, room)
        task = asyncio.create_task(self._turn(self.turns, key, number, prompt, room, stop))
        self._under_way[number] = task, self.branches[number]
        self.turns += 1
        return task

    def aside(self) -> AbstractContextManager[None]:
        """Have nobody wait for this episode while it waits for what others hold."""
        return self._service.sampler.aside(self._number)

    def close(self) -> None:
        """Ask for nothing more, and drop any turn that the agent has not waited for.

        Until then, the others in lockstep wait for this one.
        """
        if not self.is_closed:
            self.is_closed = True
            self._service.sampler.leave(self._number)
            for number, (task, before) in self._under_way.items():
                task.cancel()
                self.branches[number] = before

    def has_diverged(self) -> bool:
        """Tell, once, if the agent has not asked again for all the turns that were stored."""
        unplayed, self._unplayed = self._unplayed, 0
        self._forget_stored()
        return unplayed > 0

    async def _turn(
        self, count: int, key: Key, number: int, prompt: ModelInput, room: int, stop: Sequence[str]
    ) -> Turn:
        branch, ids = self.branches[number], prompt.ids[:0]
        shown = prompt.after(len(branch.prompt) + len(branch.ids))
        while True:
            part, context = key._replace(offset=len(ids)), prompt.followed_by(ids)
            if not (more := self._replayed(part, context)):
                more = await self._sampled(part, branch, shown, room - len(ids), stop)
            branch = self.branches[number] = branch.followed_by(more, shown)
            shown, ids, end = shown.before(0), np.append(ids, more.ids), len(branch.ids)
            self.log.put(_name(part), [number, end - len(more.ids), end, more.finish_reason])
            if more.finish_reason:
                self.branches[number] = replace(branch, turn_numbers=(*branch.turn_numbers, count))
                del self._under_way[number]
                return Turn(ids, more.finish_reason, number, end, key)

    async def _sampled(
        self, key: Key, branch: Branch, shown: ModelInput, room: int, stop: Sequence[str]
    ) -> Completion:
        sampler, earlier = self._service.sampler, np.append(branch.ids, shown.ids)
        answer = sampler.sample(
            branch.prompt,
            [key],
            earlier=[earlier] if len(earlier) else [],
            shown_media=branch.shown_media + moved(shown.media, len(branch.ids)),
            max_tokens=room,
            stop=stop,
            client=self._number,
            shown=len(shown) if len(branch.ids) else 0,  # A new branch repeats what it is shown.
        )
        [more] = await asyncio.wrap_future(answer)
        if not self._has_epoch:
            self.epoch, self._has_epoch = more.epoch, True
        if key.offset and (strings := [*sampler.stop, *stop]):
            return StopStrings(strings, self._service.tokenizer).cut(earlier[-key.offset :], more)
        return more

    def _replayed(self, key: Key, context: ModelInput) -> Completion | None:
        if place := self.log.take(_name(key)):
            number, start, end, finish_reason = place
            if (branch := self._stored[number]).context(start).key == context.key:
                self._unplayed -= end - start
                return branch.part(start, end, finish_reason, self.epoch)
        self._forget_stored()  # What was stored after this may belong to other turns.
        return None

    def _forget_stored(self) -> None:
        self._stored = ()
        self.log.forget_stored()

    def _start_of(self, prompt: ModelInput) -> ModelInput:
        """Give the part that is its branch's prompt. The rest counts as new tokens."""
        known = (one.prompt for one in reversed(self.branches) if prompt.extends(one.prompt))
        return next(known, prompt.before(self._service.sampling.prompt_tokens))

    def _branch_for(self, prompt: ModelInput) -> int:
        start = self._start_of(prompt)
        for number, one in reversed(list(enumerate(self.branches))):
            is_free = one.prompt is start and number not in self._under_way
            if is_free and prompt.extends(one.context(len(one.ids))):
                return number
        self.branches.append(replace(Branch.given(), prompt=start, versions=()))
        return len(self.branches) - 1


def _name(key: Key) -> str:
    return f"turn {key.name or key.turn} from {key.offset}"
