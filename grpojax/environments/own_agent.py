"""The user's agent, a function or a command, which plays a whole episode as it likes."""

import asyncio
import inspect
import logging
import shutil
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from grpojax.chat.asking import Speaker
from grpojax.config.environment import EnvironmentConfig
from grpojax.config.functions import load_function, script_files, source_file
from grpojax.environments.agent_client import AgentClient
from grpojax.environments.calling import Caller, Calls, Overdue
from grpojax.environments.command import Command
from grpojax.environments.instance import checked_result, read_reward
from grpojax.environments.runners import CallFailed, EnvironmentFailed
from grpojax.errors import Refusal
from grpojax.runtime.masking import masked
from grpojax.runtime.plain_data import as_json, copied
from grpojax.types import Row

_KEY = "environment.agent"
log = logging.getLogger(__name__)


class Earned(NamedTuple):
    """What an agent returned. `rewards` is empty if it died because the model had run out."""

    rewards: dict[str, float | None]
    extras: dict[str, Any]


class OwnAgent:
    """`files` are those that its code came from. If it `must_score`, nothing else gives rewards."""

    def __init__(self, config: EnvironmentConfig, must_score: bool = False) -> None:
        self._args, self._must_score = config.args, must_score
        self._words = config.agent if isinstance(config.agent, list) else []
        if isinstance(config.agent, str):
            self._function = _checked_function(config.agent, config.args)
            self.files = list(filter(None, [source_file(config.agent)]))
        elif shutil.which(self._words[0]):
            self.files = script_files(self._words)
        else:
            raise Refusal(f"{_KEY}: {self._words[0]!r} is no program that can be run.")

    async def play(
        self, speaker: Speaker, row: Row, base_url: str, api_key: str, calls: Calls
    ) -> Earned:
        """Play one episode, on the episodes' loop, or raise EnvironmentFailed.

        An agent that dies after it was refused a turn has not failed: the policy used up the
        context or the turns, and must see what that costs.
        """
        run = self._run_command if self._words else self._run_function
        try:
            result = await run(speaker, row, base_url, api_key, calls)
        except CallFailed as failure:
            if speaker.ran_out:
                return Earned({}, {})
            hint = " That is environment.timeout_seconds." if isinstance(failure, Overdue) else ""
            raise EnvironmentFailed(f"The agent failed: {failure.detail}{hint}") from None
        earned: Earned = checked_result("The agent", _earned, result)
        if earned.rewards["agent"] is None and speaker.ran_out:
            return Earned({}, earned.extras)
        if earned.rewards["agent"] is None and self._must_score:
            how = "print a number as its last line" if self._words else "return a number"
            raise EnvironmentFailed(
                f"The agent gave no reward. Have it {how}, or name a function in `rewards`."
            )
        return earned

    async def _run_function(
        self, speaker: Speaker, row: Row, base_url: str, api_key: str, calls: Calls
    ) -> Any:
        client, call = AgentClient(speaker, base_url, api_key), Caller(calls, speaker)
        work = partial(self._function, client, copied(dict(row.columns)), **copied(self._args))
        try:
            return await call("The agent", work)
        finally:
            await call.leave_nothing()

    async def _run_command(
        self, speaker: Speaker, row: Row, base_url: str, api_key: str, calls: Calls
    ) -> Any:
        command = Command(self._words, base_url, api_key)
        work = partial(command.run, as_json(dict(row.columns)))
        try:
            return await calls.run("The agent", command, work, speaker)
        finally:
            if command.task:
                await asyncio.wait([command.task])
            if command.output:
                log.debug("%s: the agent printed:\n%s", row.origin, command.output)


def _checked_function(reference: str, args: Mapping[str, Any]) -> Any:
    if " " in reference and ".py:" not in reference:
        raise Refusal(f"{_KEY}: write a command as a list of words, as in [python, agent.py].")
    function = load_function(reference, _KEY)
    try:
        inspect.signature(function).bind("client", "row", **args)
    except (TypeError, ValueError) as error:
        raise Refusal(
            f"{_KEY}: {reference} must take (client, row), and any environment.args: {error}."
        ) from None
    is_async_object = inspect.iscoroutinefunction(function.__call__)  # type: ignore[operator]
    return function.__call__ if is_async_object else function  # type: ignore[operator]


def _earned(result: Any) -> Earned:
    named = dict(result) if isinstance(result, Mapping) else {"score": result}
    if "score" not in named:
        raise ValueError("a dict needs `score`.")
    return Earned({"agent": read_reward(named.pop("score"))}, masked(as_json(named)))
