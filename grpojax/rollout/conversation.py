"""An agent's requests, as turns of its episode: tokens in, and tokens out."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from grpojax.chat.asking import Ask, ContextFull, OutOfTurns, Reply
from grpojax.chat.requests import Asked, Requests
from grpojax.model_input import ModelInput
from grpojax.rollout.client import Client, Turn
from grpojax.runtime.pictures import Picture
from grpojax.runtime.plain_data import as_json, as_strict_json, copied, digest
from grpojax.types import Messages


class Conversation:
    """The `Speaker` of one episode.

    Text that is encoded again often gives other ids than the model sampled: "ab" may have been two
    tokens, and a harness writes a call's arguments in its own way. So a request is recognized by
    its messages. If they begin with a conversation that ended in a reply of ours, the prompt is
    that turn's own ids and then only what is new, and the branch goes on. Anything else, such as
    a summary or a sub-agent's task, is rendered whole. Unless it `keeps_history`, all is.

    `messages` has every reply, and between them what each later request added. The marks of
    the row's `pictures` count as images in a request, so an agent can pass its row's prompt on.
    """

    def __init__(
        self,
        client: Client,
        requests: Requests,
        max_turns: int,
        keeps_history: bool = True,
        pictures: tuple[Picture, ...] = (),
    ) -> None:
        self.messages: Messages = []
        self.last_turn, self.finish_reason, self.ran_out = "", "stop", False
        self._client, self._requests, self._keeps_history = client, requests, keeps_history
        self._max_turns, self._pictures = max_turns, pictures
        self._ends: dict[str, tuple[int, int]] = {}
        self._tasks: set[asyncio.Task[Reply]] = set()

    @property
    def turns(self) -> int:
        """The number of those that have been begun."""
        return self._client.turns

    @property
    def is_waiting(self) -> bool:
        """Whether a turn is being sampled."""
        return bool(self._tasks)

    def ask(self, ask: Ask) -> asyncio.Future[Reply]:
        """Begin a turn, or raise BadAsk."""
        try:
            if self.turns >= self._max_turns or self._client.is_closed:
                raise OutOfTurns(f"The episode has had its {self.turns} environment.max_turns.")
            prompt = self._prompt(asked := self._requests.read(ask, self._pictures))
            if (room := self._client.room(prompt)) <= 0:
                raise ContextFull(len(prompt), len(prompt) + room)
        except (ContextFull, OutOfTurns):
            self.ran_out = True
            raise
        self.ran_out, stop = False, list(filter(None, ask.stop))
        self._pictures = asked.row.pictures
        turn = self._client.generate(
            prompt, max_tokens=ask.max_tokens, stop=stop, is_in_order=False
        )
        replying = self._reply(turn, asked, prompt, stop, room)
        self._tasks.add(task := asyncio.create_task(replying))
        task.add_done_callback(self._tasks.discard)
        return task

    def count(self, ask: Ask) -> int:
        """Count the tokens that the model would read. Far past its context that is an estimate."""
        try:
            return len(self._prompt(self._requests.read(ask, self._pictures)))
        except ContextFull as full:
            return full.tokens

    async def call(self, name: str, work: Callable[[], Awaitable[Any]]) -> Any:
        """Give the result of some work, or after a resume the stored one."""

        async def plain() -> Any:
            return as_strict_json(await work())

        return copied(await self._client.log.call(f"call {name}", plain))

    def close(self) -> None:
        """End the episode, with any turn that the agent has not waited for."""
        self._client.close()

    def _prompt(self, asked: Asked) -> ModelInput:
        limit, later = self._client.longest_context, asked.later
        if later and self._keeps_history:
            last = _last_answer(later)
            if found := self._ends.get(_identity(asked, later[:last], later[last])):
                number, end = found
                context = self._client.branches[number].context(end)
                return context.followed_by(self._requests.added(asked, context.ids[-1], limit))
        return self._requests.whole(asked, limit)

    async def _reply(
        self,
        sampling: Awaitable[Turn],
        asked: Asked,
        prompt: ModelInput,
        stop: list[str],
        room: int,
    ) -> Reply:
        turn = await sampling
        self.ran_out = turn.finish_reason == "length" and len(turn.ids) == room
        message, self.last_turn, found = self._requests.answer(asked, prompt.ids, turn.ids, stop)
        name, self.finish_reason = digest(turn.key)[:24], turn.finish_reason
        for number, call in enumerate(message.get("tool_calls", ())):
            call["id"] = digest([name, number])[:9]  # Mistral's template wants nine characters.
        self._note(asked, message, turn)
        return Reply(name, message, turn.finish_reason, len(prompt), len(turn.ids), found)

    def _note(self, asked: Asked, message: dict[str, Any], turn: Turn) -> None:
        """Most harnesses send a reply back without its thinking, so it is known in both forms."""
        for form in (message, message | {"reasoning_content": ""}):
            self._ends[_identity(asked, asked.later, form)] = turn.branch, turn.end
        added = asked.row.messages if self.messages else []
        if asked.later:
            added = asked.later[_last_answer(asked.later) + 1 :]
        self.messages += as_json([*added, message])


def _last_answer(messages: Messages) -> int:
    return max(n for n, message in enumerate(messages) if message["role"] == "assistant")


def _identity(asked: Asked, before: Messages, answer: Mapping[str, Any]) -> str:
    """Hash a conversation that ends in an answer, without what harnesses drop or write anew."""
    messages = [*asked.row.messages, *before, answer]
    thinking = answer.get("reasoning_content", "").strip()
    return digest([asked.row.columns, list(map(_gist, messages)), thinking])


def _gist(message: Mapping[str, Any]) -> Any:
    if message["role"] != "assistant":
        return message
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message.get("content", "").strip(), calls
