"""A script that holds a sandbox as any user, and follows one order for each line of its input."""

import asyncio
import json
import sys
from contextlib import closing

from grpojax.sandbox import Limits, Sandbox, SandboxBroken, Stopped

PROGRAM = """
import errno, os, sys, time
def handle(code):
    try:
        exec(code, globals())
    except BaseException as error:
        return errno.errorcode.get(getattr(error, "errno", 0), type(error).__name__)
    return globals().pop("result", "done")
"""


async def serve(sandbox):
    processes = {}
    for line in sys.stdin:
        name, code, seconds, limits = json.loads(line)
        try:
            if name not in processes:
                processes[name] = await sandbox.start(Limits(**limits))
            if code is None:
                reply = processes.pop(name).close()
            else:
                reply = await processes[name].exchange(code, seconds)
        except (Stopped, SandboxBroken) as error:
            reply = f"{type(error).__name__}: {error}"
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    with closing(Sandbox(PROGRAM, [sys.argv[1]])) as held:
        asyncio.run(serve(held))
