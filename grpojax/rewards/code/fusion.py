"""A SandboxFusion server in the sandbox's place."""

import asyncio
import base64
import json
import urllib.request
from concurrent.futures import Executor
from http.client import HTTPException
from typing import Any, Self

from grpojax.sandbox import Limits, SandboxBroken, Stopped

# The server stalls on a long output, and cuts it. So everything goes through files.
_DRIVER = """
import random, resource, signal, time
print("started", flush=True)
_folder, _job = os.getcwd(), json.load(open("job"))
resource.setrlimit(resource.RLIMIT_FSIZE, (_job["bytes"], _job["bytes"]))
os.dup2(os.open("stdin", os.O_RDONLY), 0)
for _place in 1, 2:
    os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), _place)
random.seed(0)

def exchange(reply, leave=os._exit, start=[0]):
    if _job["messages"]:
        start[0] = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, _job["seconds"] if len(_job["messages"]) == 1 else 0)
        return _job["messages"].pop(0)
    for stream in sys.stdout, sys.__stdout__:
        with suppress(Exception):
            stream.flush()
    with open(_folder + "/reply", "w") as file:
        json.dump([reply, time.process_time() - start[0]], file)
    leave(0)

_message = exchange(None)
while True:
    _message = exchange(handle(_message))
"""


class RemoteProcess:
    """Acts as a `Process`. The server keeps none, so each exchange repeats the earlier ones."""

    spent = 0.0

    def __init__(
        self, url: str, program: str, threads: Executor, limits: Limits, stdin: bytes
    ) -> None:
        self._url = f"{url.rstrip('/').removesuffix('/run_code')}/run_code"
        self._program, self._threads, self._limits, self._stdin = program, threads, limits, stdin
        self._messages: list[Any] = []
        self._output, self._repeated_seconds = b"", 0.0

    async def exchange(self, message: Any, seconds: float) -> Any:
        """Send a message, and give the reply."""
        if seconds <= 0:
            raise Stopped("ran out of time")
        self._messages.append(message)
        loop = asyncio.get_running_loop()
        files = await loop.run_in_executor(self._threads, self._run, seconds)
        try:
            reply, spent = json.loads(files["reply"])
            self.spent, self._output = min(seconds, max(0.0, spent)), files["output"]
        except (KeyError, ValueError, TypeError, RecursionError):
            raise Stopped("ran out of time, or ended its process") from None
        self._repeated_seconds += self.spent
        return reply

    def output(self) -> bytes:
        """Give what it has printed."""
        return self._output

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Nothing is left on the server."""

    def _run(self, seconds: float) -> dict[str, bytes]:
        job = {
            "messages": self._messages,
            "seconds": seconds,
            "bytes": self._limits.output_mb << 20,
        }
        files = {"job": json.dumps(job).encode(), "stdin": self._stdin}
        wall_seconds = 3 * (self._repeated_seconds + seconds) + 5  # The driver limits CPU time.
        body = {
            "language": "python",
            "code": self._program + _DRIVER,
            "run_timeout": wall_seconds,
            "memory_limit_MB": self._limits.memory_mb,
            "files": {name: base64.b64encode(data).decode() for name, data in files.items()},
            "fetch_files": ["reply", "output"],
        }
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._url, json.dumps(body).encode(), headers)
        try:
            with urllib.request.urlopen(request, timeout=wall_seconds + 60) as response:
                answer = json.load(response)
            if answer["status"] == "SandboxError":
                raise ValueError(f"{answer['message']:.200}")
            # The server may miss what was printed, and the code may delete the file.
            if not ("output" in answer["files"] or answer["run_result"]["stdout"]):
                raise ValueError(answer["run_result"]["stderr"][-200:])
            return {name: base64.b64decode(data) for name, data in answer["files"].items()}
        except (OSError, HTTPException, ValueError, KeyError, TypeError, AttributeError) as error:
            raise SandboxBroken(f"the server ran nothing ({error})") from None
