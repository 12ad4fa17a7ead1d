"""An OpenEnv server as the environment, with one session on its WebSocket for each episode.

OpenEnv's own client needs an older `mcp` than ours. The protocol is small: each `{type, data}` gets
one reply of that form. How the model acts depends on the server:

- If it has MCP tools, the model calls those.
- If its action needs one plain value, such as a guess, the model's message is that value.
- Otherwise the model calls the tool `step`, whose parameters are the action's fields.
"""

import asyncio
import inspect
import json
import re
from contextlib import aclosing, suppress
from functools import partial
from importlib.util import find_spec
from typing import Any
from urllib.request import urlopen

from grpojax.chat.schemas import Schema, tool_schema
from grpojax.config.environment import EnvironmentConfig
from grpojax.environments.adapters.mcp_servers import Blocks, read_result
from grpojax.environments.environment import Environment
from grpojax.environments.kinds import Kind, NoRoom, when_there_is_room
from grpojax.environments.runners import EnvironmentFailed
from grpojax.errors import Refusal, Unavailable
from grpojax.runtime.masking import masked_error
from grpojax.runtime.plain_data import as_json, digest

_KEY, _STEP = "environment.openenv", "step"
_PLAIN_TYPES = "string", "integer", "number", "boolean"
_LONGEST_REPLY = 2**27


async def kind(config: EnvironmentConfig) -> Kind:
    """Ask the server how the model is to act."""
    if not find_spec("websockets"):
        raise Refusal(f"{_KEY} needs the `agents` extra.")
    try:
        action = await asyncio.to_thread(_action_schema, config)
        has_tools = action.get("title") in ("Action", "CallToolAction", "ListToolsAction")
        schemas = await _tools(config) if has_tools else []
    except (EnvironmentFailed, OSError, ValueError, LookupError) as error:
        problem = f"{_KEY}: {config.openenv} does not answer as an OpenEnv server: {error}"
        raise Unavailable(masked_error(problem)) from None
    fields = {name: one for name, one in action["properties"].items() if name != "metadata"}
    needed = {name: fields[name] for name in action.get("required") or fields}
    is_plain = [one.get("type") in _PLAIN_TYPES for one in needed.values()] == [True]
    field = needed.popitem() if is_plain and not has_tools else None
    if not (has_tools or field):
        parameters = {k: v for k, v in action.items() if k not in ("title", "description")}
        schemas = [
            tool_schema(_STEP, action.get("description"), parameters | {"properties": fields})
        ]
    make = partial(Session, config, field)
    reset = inspect.signature(make().reset)
    return Kind(name="openenv", make=make, schemas=schemas, reset=reset, reward="reward")


async def capacity(config: EnvironmentConfig, wanted: int) -> int:
    """Give how many of the `wanted` sessions the server allows. Only its refusal tells."""
    sessions = [Session(config) for _ in range(wanted)]
    found = await asyncio.gather(*(one.ask("state") for one in sessions), return_exceptions=True)
    await asyncio.gather(*(one.close() for one in sessions))
    return min([wanted, *(one.most for one in found if isinstance(one, NoRoom))])


class Session(Environment):
    """`field` is the name and schema of the action's one value, if the message is that."""

    def __init__(self, config: EnvironmentConfig, field: tuple[str, Schema] | None = None) -> None:
        self.is_over, self._return = False, 0.0
        self._config, self._field = config, field
        self._socket: Any = None

    async def reset(self, /, **columns: Any) -> str:
        """Begin with a seed that the row decides, so that a group's episodes get one task."""
        seed = int(digest(as_json(columns))[:8], 16) // 2
        columns = {k: v for k, v in columns.items() if k != "prompt" and v is not None}
        try:
            reply = await self.ask("reset", as_json({"seed": seed, **self._config.args, **columns}))
        except ValueError as error:
            raise EnvironmentFailed(f"OpenEnv's reset failed: {error}") from None
        if not self._field:
            return _shown(reply)
        name, schema = self._field
        request = f"Reply with only the {name}. {schema.get('description', '')}"
        return f"{_shown(reply)}\n\n{request}".strip()

    async def step(self, message: dict[str, Any]) -> str | None:
        """Take the message as the action. Where actions are calls, it ends the episode."""
        if not self._field:
            return None
        try:
            text = _shown(await self._act({self._field[0]: (message.get("content") or "").strip()}))
        except ValueError as error:
            text = f"Error: {error}"
        return None if self.is_over else text

    async def call(self, name: str, arguments: dict[str, Any]) -> str | Blocks:
        """Take a call as the action. OpenEnv allows no MCP tool the name `step`."""
        if self.is_over:
            return "The episode is over."
        if name == _STEP:
            return _shown(await self._act(arguments))
        reply = await self._act({"type": "call_tool", "tool_name": name, "arguments": arguments})
        result, error = (reply["observation"].get(key) for key in ("result", "error"))
        if isinstance(error, dict):
            raise ValueError(error.get("message"))
        is_mcp = isinstance(result, dict) and isinstance(result.get("content"), list)
        return read_result(result) if is_mcp else _shown(reply)

    async def reward(self) -> float:
        """Give the sum of the actions' rewards."""
        return self._return

    async def close(self) -> None:
        """End the session. The server hangs up only once its place is free for the next."""
        from websockets import ConnectionClosed

        if socket := self._socket:
            self._socket = None
            with suppress(ConnectionClosed, TimeoutError):
                await socket.send(json.dumps({"type": "close"}))
                await asyncio.wait_for(socket.wait_closed(), self._config.timeout_seconds)
            socket.transport.abort()

    aclose = close

    async def ask(self, what: str, data: Any = None) -> dict[str, Any]:
        """Give the reply's data. An error that the session outlives is a ValueError."""
        from websockets import ConnectionClosed, WebSocketException, connect

        seconds = self._config.timeout_seconds
        try:
            async with asyncio.timeout(seconds):
                self._socket = self._socket or await connect(
                    _address(self._config, "ws", "ws"),
                    open_timeout=None,
                    ping_interval=None,  # A server that is busy with a step answers no ping.
                    max_size=_LONGEST_REPLY,
                )
                with suppress(ConnectionClosed):  # A server that has hung up has said why.
                    message = {"type": what} if data is None else {"type": what, "data": data}
                    await self._socket.send(json.dumps(message))
                reply = json.loads(await self._socket.recv())
        except (OSError, WebSocketException) as error:
            reason = str(error) or f"no answer came within {seconds:g} s"
            raise EnvironmentFailed(masked_error(f"OpenEnv's {what} failed: {reason}.")) from None
        data = reply["data"]
        if reply["type"] != "error":
            return dict(data)
        if data["code"] == "CAPACITY_REACHED":
            await self.close()
            raise NoRoom(data["max_sessions"])
        if data["code"] not in ("VALIDATION_ERROR", "EXECUTION_ERROR"):
            raise EnvironmentFailed(f"OpenEnv's {what} failed: {data['message']}")
        faults = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in data.get("errors", ())]
        raise ValueError("; ".join(faults) or data["message"])

    async def _act(self, action: dict[str, Any]) -> dict[str, Any]:
        reply = await self.ask("step", action)
        self._return += reply["reward"] or 0
        self.is_over = reply["done"]
        return reply


def _address(config: EnvironmentConfig, scheme: str, path: str) -> str:
    base = re.sub("^(http|ws)", scheme, str(config.openenv)).rstrip("/").removesuffix("/ws")
    return f"{base}/{path}"


def _action_schema(config: EnvironmentConfig) -> Schema:
    with urlopen(_address(config, "http", "schema"), timeout=config.timeout_seconds) as response:
        return dict(json.load(response)["action"])


async def _tools(config: EnvironmentConfig) -> list[Schema]:
    async with aclosing(Session(config)) as session:
        reply = await when_there_is_room(partial(session.ask, "step", {"type": "list_tools"}))
    tools = reply["observation"]["tools"]
    return [tool_schema(one["name"], one["description"], one["input_schema"]) for one in tools]


def _shown(reply: dict[str, Any]) -> str:
    """Give an observation's one text, or else its JSON. An empty one shows its metadata."""
    fields = {k: v for k, v in reply["observation"].items() if v not in (None, "", [], {})}
    metadata = fields.pop("metadata", reply.get("metadata"))
    values = list((fields := fields or metadata or {}).values())
    if len(values) <= 1 and all(isinstance(value, str) for value in values):
        return "".join(values)
    return json.dumps(fields, ensure_ascii=False)
