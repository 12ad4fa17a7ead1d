"""What an agent's function is given: its episode's address and key, and the model without HTTP."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from grpojax.chat.asking import Ask, Speaker
from grpojax.runtime.plain_data import copied


class AgentClient:
    """`base_url` and `api_key` are for any library's client. The key ends with the episode.

    In `async` code the methods are awaited. In plain code they return their result.
    """

    def __init__(self, speaker: Speaker, base_url: str, api_key: str) -> None:
        self.base_url, self.api_key = base_url, api_key
        self._speaker, self._episodes = speaker, asyncio.get_running_loop()

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        max_tokens: int | None = None,
    ) -> Any:
        """Give the model's next message as a dict. What cannot be asked raises ValueError."""
        ask = Ask(copied(messages), copied(tools), max_tokens)

        async def turn() -> dict[str, Any]:
            reply = await asyncio.shield(self._speaker.ask(ask))
            return dict(copied(reply.message))

        message = asyncio.run_coroutine_threadsafe(turn(), self._episodes)
        return _awaited(message) if _is_in_a_loop() else message.result()

    def call(self, name: str, function: Callable[[], Any]) -> Any:
        """Give `function()` as JSON values. After a resume, give what it gave before instead.

        The function runs here, where the agent does. The speaker only says whether it `is_due`,
        and stores the `result`.
        """
        is_due, result = Future[bool](), Future[Any]()

        async def work() -> Any:
            is_due.set_result(True)
            return await asyncio.wrap_future(result)

        async def in_a_loop() -> Any:
            try:
                if await asyncio.shield(asyncio.wrap_future(is_due)):
                    found = function()
                    result.set_result(await found if inspect.isawaitable(found) else found)
                return await _awaited(stored)
            finally:
                stored.cancel()

        stored = asyncio.run_coroutine_threadsafe(self._speaker.call(name, work), self._episodes)
        stored.add_done_callback(lambda _: None if is_due.done() else is_due.set_result(False))
        if _is_in_a_loop():
            return in_a_loop()
        try:
            if is_due.result():
                result.set_result(function())
            return stored.result()
        finally:
            stored.cancel()


async def _awaited(future: Future[Any]) -> Any:
    return await asyncio.wrap_future(future)


def _is_in_a_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
