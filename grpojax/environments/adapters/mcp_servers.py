"""The tools of an MCP server, through the official SDK, on one connection for each episode."""

import asyncio
import json
import logging
import os
import shlex
import tempfile
from collections.abc import Mapping
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from importlib.util import find_spec
from typing import IO, Any

from grpojax.chat.schemas import Schema, tool_schema
from grpojax.environments.kinds import Kind
from grpojax.environments.runners import EnvironmentFailed
from grpojax.errors import Refusal, Unavailable
from grpojax.runtime.masking import masked_error

_KEY = "environment.mcp"
_STDERR_BYTES = 500
logging.getLogger("mcp").addHandler(logging.NullHandler())  # Or its tracebacks reach the terminal.


async def kind(server: str | list[str], seconds: float) -> Kind:
    """Connect once, to list the tools."""
    if not find_spec("mcp"):
        raise Refusal(f"{_KEY} needs the `agents` extra.")
    # A thousand servers that started at once would all pass their deadlines.
    make = partial(Connection, server, seconds, asyncio.Semaphore(os.cpu_count() or 1))
    try:
        connection = make()
        schemas = await connection.schemas()
    except EnvironmentFailed as failure:
        raise Unavailable(f"{_KEY}: {failure}") from None
    if not schemas:
        raise Refusal(f"{_KEY}: {connection.name} has no tools.")
    return Kind(name=connection.name, make=make, schemas=schemas)


class Blocks(list[dict[str, Any]]):
    """A result with images, as a message's parts. Each has a `text` for a model that sees none."""


def read_result(result: Mapping[str, Any]) -> str | Blocks:
    """Give a tool's result, with a note for what is no text and no image. Raise for an error."""
    parts, blocks = [], Blocks()
    for block in result.get("content") or ():
        inner = block.get("resource") or block
        mark = " ".join(filter(None, [block["type"], inner.get("uri"), "not shown"]))
        parts.append(inner.get("text", f"[{mark}]"))
        kind = {"type": "image", "data": block["data"]} if block["type"] == "image" else {}
        blocks += [{"type": "text", "text": "\n"}, {"type": "text", "text": parts[-1]} | kind]
    if not parts and result.get("structured_content") is not None:
        parts = [json.dumps(result["structured_content"], ensure_ascii=False)]
    if result.get("is_error"):
        raise ValueError("\n".join(parts))
    has_images = any("data" in block for block in blocks)
    return Blocks(blocks[1:]) if has_images else "\n".join(parts)


class Connection:
    """Must be closed in the task that has reset it. A command's process lasts as long."""

    def __init__(self, server: str | list[str], seconds: float, starts: asyncio.Semaphore) -> None:
        self.name = masked_error(server if isinstance(server, str) else shlex.join(server))
        self._server, self._seconds, self._starts = server, seconds, starts
        self._open = AsyncExitStack()
        self._stderr: IO[str] | None = None

    async def reset(self) -> None:
        """Connect, and add nothing to the prompt."""
        import mcp

        options: dict[str, Any] = {"validate_tool_results": False}  # That lists the tools again.
        try:
            if isinstance(server := self._server, str):
                client = mcp.Client(server, keep_open_on_network_error=True, **options)
            else:
                stderr = self._open.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
                self._stderr, variables = stderr, dict(os.environ)
                words = mcp.StdioServerParameters(command=server[0], args=server[1:], env=variables)
                client = mcp.Client(mcp.stdio_client(words, stderr), **options)
            async with self._starts, asyncio.timeout(self._seconds):
                self._client = await self._open.enter_async_context(client)
        except Exception as error:
            raise self._failure(error) from None

    async def schemas(self) -> list[Schema]:
        """Connect, list the tools of every page, and close."""
        async with aclosing(self):
            await self.reset()
            try:
                async with asyncio.timeout(self._seconds):
                    pages = [await self._client.list_tools()]
                    while cursor := pages[-1].next_cursor:
                        pages.append(await self._client.list_tools(cursor=cursor))
            except Exception as error:
                raise self._failure(error) from None
        tools = (tool for page in pages for tool in page.tools)
        return [tool_schema(one.name, one.description, one.input_schema) for one in tools]

    async def call(self, name: str, arguments: dict[str, Any]) -> str | Blocks:
        """Give a tool's result. The server's errors are the model's to see, but not its loss."""
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

        try:
            result = await self._client.call_tool(name, arguments, self._seconds)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            raise self._failure(error) from None
        return read_result(result.model_dump(mode="json"))

    async def close(self) -> None:
        """Disconnect."""
        with suppress(Exception):  # The SDK raises again what has broken the connection.
            await self._open.aclose()

    aclose = close

    def _failure(self, error: BaseException) -> EnvironmentFailed:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        reason = f"No answer came within {self._seconds:g} s"
        if not isinstance(error, TimeoutError):
            reason = str(error.__cause__ or error) or type(error).__name__
        if self._stderr and (size := os.fstat(file := self._stderr.fileno()).st_size):
            tail = os.pread(file, _STDERR_BYTES, max(size - _STDERR_BYTES, 0))
            reason += f". Its stderr ends with {tail.decode(errors='replace').strip()!r}"
        return EnvironmentFailed(masked_error(f"The MCP server {self.name} failed: {reason}."))
