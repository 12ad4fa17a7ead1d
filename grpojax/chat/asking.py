"""What an agent asks of the model and what it gets back, in whichever API it speaks."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class Ask:
    """One request for a turn.

    `messages` may be in any spelling that `read_prompt` reads, and `tools` are OpenAI's function
    schemas. `template_args` go to the chat template, as a row's `chat_template_kwargs` do.
    """

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    template_args: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    """The model's turn, as a message in our one form, in which each call has an `id`.

    `finish_reason` is `stop` or `length`. If a `stop_string` ended it, the text ends before that.
    `id` is letters and digits, and the same whenever a run is repeated.
    """

    id: str
    message: dict[str, Any]
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    stop_string: str | None = None


class BadAsk(ValueError):
    """The model cannot be asked this. Nothing was sampled, and the episode is as it was."""


class ContextFull(BadAsk):
    """The messages have so many `tokens` that none is left of the `limit` for an answer."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens, and the messages have "
            f"{tokens}. Shorten them, or raise rollout.max_new_tokens."
        )
        self.tokens, self.limit = tokens, limit


class OutOfTurns(BadAsk):
    """The episode has had all of its `environment.max_turns`."""


class Answerer(Protocol):
    """What the endpoint needs of a model. It calls it on the episodes' loop."""

    def ask(self, ask: Ask) -> asyncio.Future[Reply]:
        """Begin a turn, or raise BadAsk at once. The turn is cancelled only if the episode ends."""

    def count(self, ask: Ask) -> int:
        """Count the tokens that the model would read, or raise BadAsk. This is no turn."""


class Speaker(Answerer, Protocol):
    """One episode's model, with what an agent's runner asks of it on that same loop."""

    @property
    def is_waiting(self) -> bool:
        """Whether a turn is being sampled, which may last over several steps of training."""

    @property
    def turns(self) -> int:
        """The number of those that have been begun."""

    @property
    def ran_out(self) -> bool:
        """Whether a full context, or the limit on turns, refused or cut the last request."""

    async def call(self, name: str, work: Callable[[], Awaitable[Any]]) -> Any:
        """Give the result of some work, as JSON. After a resume, give the stored one instead."""
