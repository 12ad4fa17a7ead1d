"""The built-in tool `python`: one process in the sandbox for each episode that calls it."""

from functools import partial
from pathlib import Path
from typing import Any

from grpojax.chat.schemas import tool_schema
from grpojax.environments.kinds import Kind
from grpojax.environments.runners import EnvironmentFailed
from grpojax.runtime.text import ends_of
from grpojax.sandbox import Process, Sandbox, SandboxBroken, Stopped

NAME = "python"
_MOST_CHARACTERS = 10_000
_SCHEMA = tool_schema(
    NAME,
    "Run Python code, and get what it prints and the value of its last expression. Variables and "
    "files last from call to call. There is no network.",
    {
        "type": "object",
        "properties": {"code": {"type": "string", "description": "The code to run."}},
        "required": ["code"],
    },
)


def kind(seconds: float) -> Kind:
    """Start the sandbox, in which a call will have so many seconds."""
    sandbox = Sandbox(Path(__file__).with_name("python_inside.py").read_text())
    return Kind(name=NAME, make=partial(PythonSession, sandbox, seconds), schemas=[_SCHEMA])


class PythonSession:
    """Starts its process at the first call, and another after one that the code has ended."""

    def __init__(self, sandbox: Sandbox, seconds: float) -> None:
        self._sandbox, self._seconds = sandbox, seconds
        self._process: Process | None = None

    async def reset(self) -> None:
        """Add nothing to the prompt."""

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        """Run the code, and give its output."""
        if not isinstance(code := arguments.get("code"), str):
            raise ValueError("python takes one argument, `code`, which is a string.")
        try:
            process = self._process = self._process or await self._sandbox.start()
            await process.exchange(code, self._seconds)
            return _output(process) or "(no output)"
        except Stopped as reason:
            notice = f"The code {reason}. Python starts anew, without its variables and files."
            printed = _output(process)
            await self.close()
            return f"{printed}\n{notice}".lstrip("\n")
        except SandboxBroken as reason:
            raise EnvironmentFailed(f"The sandbox of the python tool failed: {reason}.") from None

    async def close(self) -> None:
        """End the process."""
        if self._process:
            self._process.close()
        self._process = None


def _output(process: Process) -> str:
    return ends_of(process.output().decode(errors="replace").rstrip("\n"), _MOST_CHARACTERS)
