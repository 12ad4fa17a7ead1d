"""The other side of one episode: its tools, and its object of each `Kind`."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from grpojax.chat.messages import read_prompt, text_of
from grpojax.chat.vision import Vision
from grpojax.environments.adapters import mcp_servers, openenv
from grpojax.environments.adapters.verl_tools import VerlTool, agent_data
from grpojax.environments.call_log import CallLog
from grpojax.environments.calling import Caller, Overdue
from grpojax.environments.catalog import Catalog
from grpojax.environments.environment import Environment
from grpojax.environments.kinds import Kind, when_there_is_room
from grpojax.environments.runners import CallFailed, EnvironmentFailed
from grpojax.errors import RunFailure
from grpojax.runtime.masking import masked
from grpojax.runtime.pictures import Picture, read_parts
from grpojax.runtime.plain_data import as_json, as_strict_json, copied
from grpojax.types import CALL_REWARDS, Messages, Row

_PARTS = "text", "image", "image_url"


class Instance:
    """A tool's failure becomes its result. Any other method's is an EnvironmentFailed.

    `own` is the environment's object. `warn` gets what failed, and how. While the episode waits
    for room on a server it is within `aside()`, so that the others need not wait for it.

    Results go into the `log`, which after a resume answers in place of a plain function. It does so
    for an object only if `set_state` brings that back. Otherwise the calls are made again.
    """

    def __init__(
        self,
        catalog: Catalog,
        row: Row,
        call: Caller,
        warn: Callable[[str, str], None],
        log: CallLog,
        aside: Callable[[], Any],
        vision: Vision,
    ) -> None:
        self._log, self._opening, self._is_restored = log, "", False
        self.calls = self.failed_calls = 0
        self.call_rewards: list[float] = []
        self._catalog, self._row, self._call, self._warn = catalog, row, call, warn
        self._kind, self._tools = catalog.kind(row), catalog.tools(row)
        self._aside, self._vision = aside, vision
        self._objects: dict[Kind, Any] = {}
        self._making: asyncio.Future[None] | None = None
        self._closing: asyncio.Future[None] | None = None
        self._agent_data = agent_data(row)

    @property
    def own(self) -> Any:
        """The factory's object or the OpenEnv session, once it is made."""
        return self._objects.get(self._kind) if self._kind else None

    @property
    def pictures(self) -> list[Picture]:
        """The images that the row, the environment and the tools have shown."""
        return [*self._row.pictures, *self._log.pictures.values()]

    @property
    def is_over(self) -> bool:
        """Whether a call has ended the episode."""
        return isinstance(self.own, openenv.Session) and self.own.is_over

    async def reset(self) -> str:
        """Make and reset the objects, and give the text that the environment adds to the prompt."""
        for kind in self._catalog.kinds(self._row):
            # Shielded, so that an object which is made while the run stops is still closed.
            self._making = asyncio.ensure_future(self._make(kind))
            await asyncio.shield(self._making)
            keywords = copied(self._catalog.reset_keywords(self._row, kind))
            reset = partial(self._method, kind, "reset", self._read_opening, **keywords)
            self._opening += masked(await when_there_is_room(reset, self._aside))
        if self._kind and (stored := self._log.take("state")):
            (self._opening, state), self._is_restored = stored, True
            await self._method(self._kind, "set_state", lambda _: None, copied(state))
        return self._opening

    async def save(self) -> None:
        """Log the state of an episode's only object. Without it, a resume makes the calls again."""
        if self._kind and self._kind.has_state and list(self._objects) == [self._kind]:
            try:
                state = await self._method(self._kind, "get_state", as_strict_json)
                self._log.put("state", [self._opening, state])
            except EnvironmentFailed as failure:
                self._warn("get_state", str(failure))
                self._log.put("state", None)

    def runs_calls_of(self, message: Mapping[str, Any]) -> bool:
        """Tell whether tools answer this message. Without any, `step` gets the calls too."""
        return bool(self._tools and message.get("tool_calls"))

    async def results(self, conversation: Messages) -> Messages:
        """Run the calls in the last message, and give their results in the same order."""
        self._agent_data.messages = copied(conversation) if self._catalog.has_call_rewards else []
        calls = [call["function"] for call in conversation[-1]["tool_calls"]]
        found = await asyncio.gather(*(self._logged(c["name"], c["arguments"]) for c in calls))
        self.calls += len(calls)
        self.failed_calls += sum(has_failed for *_, has_failed in found)
        self.call_rewards += [reward for _, reward, _ in found if reward is not None]
        return [
            {"role": "tool", "name": call["name"], "content": masked(text)}
            for call, (text, *_) in zip(calls, found, strict=True)
        ]

    async def step(self, message: dict[str, Any]) -> Messages | None:
        """Give the environment's answer. Without `step`, a turn that calls no tool is the last."""
        if not (self._kind and isinstance(self.own, Environment)):
            return None
        work = partial(self._method, self._kind, "step", self._read_reply, copied(message))
        reply: Messages | None = await self._log.call("step", work, again=not self._is_restored)
        return masked(reply)

    async def rewards(self) -> dict[str, float | None]:
        """Give what the episode has earned from the environment and from its calls."""
        found: dict[str, float | None] = {}
        if self._kind and self._kind.reward:
            found[self._kind.name] = await self._method(self._kind, self._kind.reward, read_reward)
        if self._catalog.has_call_rewards:
            found[CALL_REWARDS] = float(sum(self.call_rewards))
        return found

    def extra_fields(self) -> dict[str, Any]:
        """Give what verl's tools have left in `agent_data`, as JSON that a checkpoint can hold."""
        return dict(as_json(self._agent_data.extra_fields))

    async def close(self) -> None:
        """Close the objects that were made, the last first. That happens once."""
        self._closing = self._closing or asyncio.ensure_future(self._close())
        await asyncio.shield(self._closing)

    async def _make(self, kind: Kind) -> None:
        if kind.is_adapter:
            self._objects[kind] = kind.make()
        else:
            self._objects[kind] = await self._checked("The factory", kind.make, lambda x: x)

    async def _close(self) -> None:
        with suppress(EnvironmentFailed, RunFailure):
            if self._making:
                await self._making
        try:
            for kind in reversed(self._objects):
                try:
                    if kind.closes:
                        await self._method(kind, "close", lambda _: None)
                except EnvironmentFailed as failure:
                    self._warn("close", str(failure))
        finally:
            self._call.close()

    async def _logged(self, name: str, arguments: dict[str, Any]) -> Any:
        """verl's tools may leave something in `agent_data`, so they count as having state."""
        function = self._tools[name].function if name in self._tools else None
        again = isinstance(function, VerlTool) or not (function or self._is_restored)
        return await self._log.call(f"tool {name}", partial(self._result, name, arguments), again)

    async def _result(self, name: str, arguments: dict[str, Any]) -> tuple[str, float | None, bool]:
        """Errors read as in TRL, or for verl's tools as in verl, so that a model sees the same."""
        if name not in self._tools:
            if self._catalog.has_call_rewards:
                return f"Unknown function '{name}'. Available tools: {list(self._tools)}", 0.0, True
            return str({"error": f"Tool {name} not found."}), None, True
        what, function, kind = (
            f"The tool {name}",
            self._tools[name].function,
            self._tools[name].kind,
        )
        try:
            if isinstance(function, VerlTool):
                work = _then(
                    partial(self._read_verls, function),
                    function.work(copied(arguments), self._agent_data),
                )
                text, reward = await self._call(what, work, is_method=False)
                return text, checked_result(what, read_reward, reward), False
            if kind:
                work = _then(
                    self._read_result, kind.tool(self._objects[kind], name, copied(arguments))
                )
                return await self._call(what, work, is_timed=not kind.is_adapter), None, False
            assert function
            work = _then(self._read_result, partial(function, **copied(arguments)))
            return await self._call(what, work, is_method=False), None, False
        except CallFailed as failure:
            self._warn(name, f"{what} failed, as the model is told: {failure.detail}")
            if isinstance(function, VerlTool):
                return f"Error executing tool '{name}': {failure}", 0.0, True
            return str({"error": str(failure)}), None, True

    def _marked(self, result: Any) -> Any:
        """Put marks in place of its images, which the log keeps."""
        if _is_an_image(result):
            result = [{"type": "image", "image": result}]
        return read_parts(result, self._log.pictures, self._vision.refusal)

    def _read_opening(self, result: Any) -> str:
        return _opening(self._marked(result))

    def _read_reply(self, result: Any) -> Messages | None:
        return _reply(self._marked(result))

    def _read_verls(self, tool: VerlTool, result: Any) -> tuple[str, Any]:
        parts, reward = tool.read(result)
        return self._read_result(parts), reward

    def _read_result(self, result: Any) -> str:
        if isinstance(result, mcp_servers.Blocks) and self._vision.refusal:
            self._warn("images", f"A tool's image is not shown, since {self._vision.refusal}")
            return "".join(block["text"] for block in result)
        is_shown = _is_an_image(result) or _are_parts(result)
        return text_of(self._marked(result), "The result") if is_shown else str(result)

    async def _method(
        self, kind: Kind, name: str, read: Callable[[Any], Any], /, *given: Any, **named: Any
    ) -> Any:
        work = partial(getattr(self._objects[kind], name), *given, **named)
        return await self._checked(f"{kind.name}.{name}", work, read, not kind.is_adapter)

    async def _checked(
        self, what: str, work: Callable[[], Any], read: Callable[[Any], Any], is_timed: bool = True
    ) -> Any:
        try:
            return checked_result(what, read, await self._call(what, work, is_timed=is_timed))
        except CallFailed as failure:
            is_starved = isinstance(failure, Overdue) and what.endswith((".reset", "factory"))
            hint = (
                " If it waits for a free session, set environment.max_episodes."
                if is_starved
                else ""
            )
            raise EnvironmentFailed(f"{what} failed: {failure.detail}{hint}") from None


def _then(read: Callable[[Any], Any], work: Callable[[], Any]) -> Callable[[], Any]:
    """Read a tool's result as part of its call, since even `str` runs users' code."""

    def finish(result: Any) -> Any:
        return later(lambda: result) if inspect.isawaitable(result) else read(result)

    async def later(begin: Callable[[], Any]) -> Any:
        return finish(await begin())

    return partial(later, work) if inspect.iscoroutinefunction(work) else lambda: finish(work())


def _is_an_image(result: Any) -> bool:
    return isinstance(result, Picture) or hasattr(result, "getpixel")  # PIL's images have that.


def _are_parts(result: Any) -> bool:
    is_list = isinstance(result, list) and bool(result)
    return is_list and all(isinstance(x, Mapping) and x.get("type") in _PARTS for x in result)


def checked_result(what: str, read: Callable[[Any], Any], result: Any) -> Any:
    """Read what users' code has returned, or raise EnvironmentFailed."""
    try:
        return read(result)
    except Exception as problem:
        shown = masked(repr(result))
        shown = shown if len(shown) <= 60 else f"{shown[:60]}…"
        raise EnvironmentFailed(masked(f"{what} returned {shown}, but {problem}")) from None


def _opening(result: Any) -> str:
    has_roles = isinstance(result, list) and any(
        isinstance(x, Mapping) and "role" in x for x in result
    )
    if has_roles or not isinstance(result, str | list | None):
        raise ValueError("reset must return text or None. The text is added to the row's prompt.")
    return text_of(result or "", "it")


def _reply(result: Any) -> Messages | None:
    if _are_parts(result):
        result = text_of(result, "it")
    if result is None or isinstance(result, str):
        return None if result is None else [{"role": "user", "content": result}]
    messages = read_prompt(result, "it", may_be_blank=True)
    assert isinstance(messages, list)
    if any(message["role"] == "assistant" for message in messages):
        raise ValueError("only the model writes the assistant's messages.")
    return messages


def read_reward(result: Any) -> float | None:
    """Give a reward as a float, or raise ValueError."""
    if result is not None and (isinstance(result, str) or not abs(float(result)) < 1e18):
        raise ValueError("a reward is a finite number, or None.")
    return None if result is None else float(result)
