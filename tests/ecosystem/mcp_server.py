"""A real MCP server with a counter. It speaks on standard input, or on a given port."""

import base64
import os
import sys
import time

from mcp.server import MCPServer
from mcp.server.mcpserver import Image


class Paged(MCPServer):
    """Lists two tools a page."""

    async def _handle_list_tools(self, context, params):
        found = await super()._handle_list_tools(context, params)
        first = int(params.cursor) if params and params.cursor else 0
        cursor = str(first + 2) if first + 2 < len(found.tools) else None
        page = {"tools": found.tools[first : first + 2], "next_cursor": cursor}
        return found.model_copy(update=page)


server, counted = Paged("counter"), []


@server.tool(name="count-up")
def count(by: int) -> int:
    """Add to the counter."""
    counted.append(by)
    return sum(counted)


@server.tool()
def picture():
    """Draw."""
    red = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLv"
    red += "AAAAAElFTkSuQmCC"
    return ["Here:", Image(data=base64.b64decode(red), format="png")]


@server.tool()
def pid() -> int:
    """Tell."""
    return os.getpid()


@server.tool()
def hang() -> None:
    """Wait."""
    time.sleep(3600)


@server.tool()
def crash() -> None:
    """End."""
    os._exit(3)


print("The counter is up.", file=sys.stderr, flush=True)
if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
