"""Running users' `async` functions, on one lasting loop, which clients that they keep rely on."""

import asyncio
import inspect
import threading
from functools import cache
from typing import Any

from grpojax.config.functions import describe

_LOOP_LOCK = threading.Lock()


def awaited(results: list[Any]) -> list[Any]:
    """Await coroutines side by side. Other results stay as they are."""
    if not any(map(inspect.isawaitable, results)):
        return results

    async def one(result: Any) -> Any:
        try:
            return await result if inspect.isawaitable(result) else result
        except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
            raise RuntimeError(describe(error)) from None  # They would end the loop unseen.

    async def together() -> list[Any]:
        return await asyncio.gather(*map(one, results))

    with _LOOP_LOCK:  # Two functions may be the first at once, and `cache` would make two loops.
        future = asyncio.run_coroutine_threadsafe(together(), _event_loop())
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async rewards", daemon=True).start()
    return loop
