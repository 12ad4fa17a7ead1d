"""The kinds of object that are opened with an episode and closed with it.

A user's factory makes one kind. Each adapter brings another: a Python session, a connection to an
MCP server, a session on an OpenEnv server. An episode has one object of each kind that it uses.
"""

import asyncio
import inspect
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from grpojax.chat.schemas import Schema, schema_of
from grpojax.config.environment import EnvironmentConfig
from grpojax.environments.calling import Caller, Calls
from grpojax.environments.environment import Environment
from grpojax.environments.runners import CallFailed, EnvironmentFailed
from grpojax.errors import Refusal
from grpojax.runtime.plain_data import copied

FACTORY_KEY = "environment.factory"
_RETRY_SECONDS, _SILENT_TRIES = 0.25, 120
log = logging.getLogger(__name__)


class NoRoom(EnvironmentFailed):
    """A server has all the sessions that it allows, which are `most`."""

    def __init__(self, most: int) -> None:
        super().__init__(f"All {most} sessions of the environment's server are in use.")
        self.most = most


@dataclass(frozen=True, eq=False, kw_only=True)
class Kind:
    """How to make such an object, and what it can do. `reward` is the name of a method, if any.

    The tools of a user's object are its methods. An adapter's all go through its `call`. Its
    methods are `async`, keep their own deadlines, and raise EnvironmentFailed if it is broken.
    """

    name: str
    make: Callable[[], Any]
    schemas: list[Schema]
    reset: inspect.Signature = inspect.Signature()  # noqa: RUF009
    reward: str | None = None
    closes: bool = True
    has_state: bool = False
    is_adapter: bool = True

    def tool(self, made: Any, name: str, arguments: dict[str, Any]) -> Callable[[], Any]:
        """Prepare a call of one object's tool."""
        if self.is_adapter:
            return partial(made.call, name, arguments)
        return partial(getattr(made, name), **arguments)


async def when_there_is_room(
    attempt: Callable[[], Awaitable[Any]], waiting: Callable[[], Any] = nullcontext
) -> Any:
    """Try until the server has room. The time after the first try is spent within `waiting()`."""
    with suppress(NoRoom):
        return await attempt()
    with waiting():
        for tries in itertools.count(1):
            await asyncio.sleep(_RETRY_SECONDS)
            try:
                return await attempt()
            except NoRoom as full:
                if tries == _SILENT_TRIES:
                    log.warning("%s Waiting until another client frees one.", full)


async def of_factory(factory: Callable[..., Any], config: EnvironmentConfig) -> Kind:
    """Make one instance, as a factory need not be a class, and close it again."""
    call = Caller(Calls(config.timeout_seconds))

    def make() -> Any:
        return factory(**copied(config.args))

    try:
        instance = await call("The factory", make)
        try:
            return _kind_of(make, instance)
        finally:
            if _takes(instance, "close"):
                await call("close", instance.close)
    except CallFailed as failure:
        raise Refusal(
            f"{FACTORY_KEY}: making or closing an instance failed: {failure.detail}"
        ) from None
    finally:
        call.close()


def _kind_of(factory: Callable[[], Any], instance: Any) -> Kind:
    """In TRL's kind of class every other public method is a tool, in alphabetical order."""
    name, closes = type(instance).__name__, _takes(instance, "close")
    is_ours = isinstance(instance, Environment)
    if not callable(getattr(instance, "reset", None)):
        raise Refusal(f"{FACTORY_KEY}: {name} needs a method `reset`.")
    rewards = ("reward", "get_reward") if is_ours else ("get_reward",)
    reward = next((method for method in rewards if callable(getattr(instance, method, None))), None)
    has_state = _takes(instance, "get_state") and _takes(instance, "set_state", "state")
    no_tools = {"reset", reward, "close"} if closes else {"reset", reward}
    if has_state:
        no_tools |= {"get_state", "set_state"}
    schemas = [
        schema_of(getattr(instance, method), FACTORY_KEY)
        for method, _ in inspect.getmembers(type(instance), inspect.isfunction)
        if not (is_ours or method.startswith("_") or method in no_tools)
    ]
    return Kind(
        name=name,
        make=factory,
        schemas=schemas,
        reset=inspect.signature(instance.reset),
        reward=reward,
        closes=closes,
        has_state=has_state,
        is_adapter=False,
    )


def _takes(instance: Any, method: str, *arguments: Any) -> bool:
    """Tell whether it can be called so. A `close` that needs a door's name is a tool."""
    try:
        inspect.signature(getattr(instance, method)).bind(*arguments)
    except (AttributeError, TypeError, ValueError):
        return False
    return True
