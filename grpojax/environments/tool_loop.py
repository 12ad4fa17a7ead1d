"""The built-in agent: the model's turns alternate with its tools' results or a game's replies."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from grpojax.chat.parser import Parser
from grpojax.chat.renderer import Renderer
from grpojax.chat.tokenizer import Tokenizer
from grpojax.environments.catalog import Catalog
from grpojax.environments.instance import Instance
from grpojax.environments.runners import EnvironmentFailed
from grpojax.errors import Refusal
from grpojax.model_input import ModelInput
from grpojax.runtime.pictures import cut
from grpojax.runtime.plain_data import as_json
from grpojax.types import Messages, Prompt, Transcript, with_thinking_opened

if TYPE_CHECKING:
    from grpojax.rollout.client import Client

_LONGEST_TOKEN = 64
"""More characters than this for each token of room are not worth encoding."""


@dataclass(frozen=True)
class Chat:
    """A run's tools, how its messages become tokens and back, and the `positions` of its model."""

    catalog: Catalog
    tokenizer: Tokenizer
    renderer: Renderer
    parser: Parser
    positions: int


class _Answer(NamedTuple):
    """The environment's messages, the `context` that ends in them, and the `room` after that."""

    messages: Messages
    new_ids: np.ndarray
    context: ModelInput
    room: int


class ToolLoop:
    """One episode, from the environment's reset to its reward. It is a `Player`.

    It only appends, so it has one branch. With `history: template` each turn's prompt is rendered
    anew, and a branch ends wherever the template rewrites an earlier turn.
    """

    def __init__(self, chat: Chat, instance: Instance, client: "Client", prompt: Prompt) -> None:
        self.prompt, self._client = prompt, client
        self._chat, self._config, self._instance = chat, chat.catalog.config, instance
        self._messages: Messages = []
        self._failure = self._opening = self._last_turn = ""
        self._cuts = 0

    @property
    def own(self) -> Any:
        """The user's environment object."""
        return self._instance.own

    async def reset(self) -> None:
        """Let the environment begin, and add to the prompt."""
        try:
            opening = await self._instance.reset()
            self.prompt = self._chat.tokenizer.extended(
                self.prompt, opening, self._instance.pictures
            )
            self._opening = opening
            if len(self.prompt.ids) >= self._chat.positions:
                raise Refusal(
                    f"The prompt fills all {self._chat.positions} positions of the model."
                )
        except (EnvironmentFailed, Refusal) as failure:
            self._failure = str(failure)

    async def play(self) -> tuple[str, Transcript]:
        """Play on from the reset. Say why it ended and what went on."""
        instance, finish_reason = self._instance, ""
        rewards: dict[str, float | None] = {}
        try:
            with closing(self._client):  # The others need not wait for this one's reward.
                if not self._failure:
                    finish_reason = await self._take_turns()
            rewards = {} if self._failure else await instance.rewards()
        except EnvironmentFailed as failure:
            self._failure = str(failure)
        return "failed" if self._failure else finish_reason, Transcript(
            as_json(self._messages),
            self._last_turn,
            self._opening,
            instance.calls,
            instance.failed_calls,
            self._cuts,
            instance.call_rewards,
            rewards,
            self._failure,
            instance.extra_fields(),
        )

    async def save(self) -> None:
        """Log the environment's state, if it gives one."""
        await self._instance.save()

    async def close(self) -> None:
        """Close the environment."""
        await self._instance.close()

    async def _take_turns(self) -> str:
        chat, context, shown = self._chat, self.prompt.input, self.prompt.ids
        for count in range(1, self._config.max_turns + 1):
            turn = await self._client.generate(context)
            schemas = chat.catalog.schemas(self.prompt.row)
            self._messages.append(chat.parser.parse(shown, turn.ids, schemas))
            said = chat.renderer.unclosed(turn.ids, turn.finish_reason)
            [self._last_turn] = chat.tokenizer.decode([said])
            if chat.parser.opens_thinking(shown):
                self._last_turn = with_thinking_opened(self._last_turn)
            if turn.finish_reason != "stop":
                break
            context = context.followed_by(turn.ids)
            if not (answer := await self._answer(context, count == self._config.max_turns)):
                break
            if answer.room <= 0:
                return "length"
            self._messages += answer.messages
            context, shown = answer.context, answer.new_ids
        return turn.finish_reason

    async def _answer(self, before: ModelInput, is_last: bool) -> _Answer | None:
        """A game sees the last turn too, but its calls are not run."""
        message, most = self._messages[-1], max(self._client.room(before), 1) * _LONGEST_TOKEN
        if not self._instance.runs_calls_of(message):
            reply = await self._instance.step(message)
            return (
                None if reply is None or is_last else self._shown(before, _shortened(reply, most))
            )
        if is_last:
            return None
        turns = self._chat.tokenizer.template.turns(self.prompt.row)
        results = await self._instance.results([*turns, *self._messages])
        return None if self._instance.is_over else self._fitted(before, results, most)

    def _fitted(self, before: ModelInput, results: Messages, most: int) -> _Answer:
        """Cut results that leave the model no room, until they take half of what is left."""
        longest = max(len(result["content"]) for result in results)
        most = min(most, longest, self._config.max_result_characters or longest)
        answer = self._shown(before, _shortened(results, most))
        if answer.room <= 0:
            room = self._shown(before, _shortened(results, 0)).room
            while most > 0 and (used := room - answer.room) > max(room // 2, 0):
                most = max(most * (room // 2) // used, 0)
                answer = self._shown(before, _shortened(results, most))
        self._cuts += sum(a is not b for a, b in zip(answer.messages, results, strict=True))
        return answer

    def _shown(self, before: ModelInput, reply: Messages) -> _Answer:
        renderer, messages = self._chat.renderer, [*self._messages, *reply]
        row = replace(self.prompt.row, pictures=tuple(self._instance.pictures))
        try:
            added = renderer.reply(row, messages, before.ids[-1])
            context = before.followed_by(added)
            if self._config.history == "template":
                context = renderer.encoded(renderer.whole(row, messages), row.pictures)
        except ValueError as problem:
            raise EnvironmentFailed(f"The environment's reply cannot be shown: {problem}") from None
        return _Answer(reply, added.ids, context, self._client.room(context))


def _shortened(messages: Messages, most: int) -> Messages:
    return [
        {**one, "content": cut(one["content"], most)} if len(one.get("content", "")) > most else one
        for one in messages
    ]
