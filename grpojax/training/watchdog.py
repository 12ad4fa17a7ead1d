"""Ending a trainer that waits for its devices for ever.

Such a wait is in native code. No exception and no signal handler can end it, and nothing can be
saved, so another thread says why and ends the process.
"""

import gc
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

from grpojax.runtime import phases
from grpojax.runtime.hosts import WAITING
from grpojax.worker.forks import undone_in_forks

_DEVICE_CODE = "jax.", "grpojax.engines.", "grpojax.learner.", "grpojax.models."
_SIGNAL_SECONDS = 30
_IDLE_FACTOR = 5
_IDLE_CPU_SHARE = 0.05
_LONGEST_TICK_SECONDS = 1
log = logging.getLogger(__name__)


def _current_frames() -> dict[int, FrameType]:
    """Give each thread's frame, with no garbage collection meanwhile.

    Python 3.11 may collect here while it holds its lock on the list of threads. Freeing an array
    lets go of the GIL, and a thread that then starts or ends keeps the GIL and waits for that lock.
    """
    with ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        return sys._current_frames()


class Watchdog:
    """Watches the thread that makes it.

    That thread waits for the devices while it stands at one instruction, in training or under
    `_DEVICE_CODE`, and `progress` stays the same. Compiling does not count, and nor does waiting
    for another host, which has its own watchdog. `progress` gives None while nothing counts.

    A wait may last `seconds`. After SIGTERM or SIGINT it may last 30 s, or three times the longest
    so far. If the devices are this process's own cores (`is_on_own_cores`) and those are idle,
    nothing can be under way, and a fifth of that is enough. `report` gets the last words.
    """

    def __init__(
        self,
        seconds: float,
        progress: Callable[[], int | None],
        is_on_own_cores: bool,
        report: Callable[[str], None] | None,
    ) -> None:
        self._seconds, self._progress, self._report = seconds, progress, report
        self._is_on_own_cores, self._watched = is_on_own_cores, threading.current_thread()
        self._ended = threading.Event()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch for a while."""
        with ExitStack() as stack:
            signals, written = os.pipe()
            for end in (signals, written):
                os.set_blocking(end, False)
                stack.callback(os.close, end)
            if self._watched is threading.main_thread():
                # Python writes a signal's number there at once, where its handler has to wait.
                before = signal.set_wakeup_fd(written, warn_on_full_buffer=False)
                stack.callback(signal.set_wakeup_fd, before)
                stack.enter_context(undone_in_forks(lambda: signal.set_wakeup_fd(-1)))
            thread = threading.Thread(target=self._watch, args=[signals], daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._ended.set)
            yield

    def _watch(self, signals: int) -> None:
        """Ticks are counted, not the clock, so that a suspended process loses nothing."""
        tick = min(self._seconds / 50, _LONGEST_TICK_SECONDS)
        waited = idle = longest = 0.0
        place, used = self._place(), time.process_time()
        stop: signal.Signals | None = None
        while not self._ended.wait(tick):
            with suppress(BlockingIOError):
                for number in os.read(signals, 4096):
                    if number in (signal.SIGTERM, signal.SIGINT):
                        stop = signal.Signals(number)
            earlier, place = place, self._place()
            earlier_used, used = used, time.process_time()
            if not place or place != earlier:
                waited, idle, longest = 0, 0, max(longest, waited)
                continue
            waited += tick
            is_idle = self._is_on_own_cores and used - earlier_used < _IDLE_CPU_SHARE * tick
            idle = idle + tick if is_idle else 0
            limit = min(self._seconds, max(_SIGNAL_SECONDS, 3 * longest)) if stop else self._seconds
            if max(waited, _IDLE_FACTOR * idle) > limit:
                self._end(place[0], waited, stop)

    def _place(self) -> tuple[FrameType, int, int] | None:
        """Say where the thread waits for the devices, if it does."""
        frames, progress = _current_frames(), self._progress()
        doing, _ = phases.current()
        is_compiling = any(f.f_code.co_name.startswith("backend_compile") for f in frames.values())
        if progress is None or is_compiling or doing == WAITING:
            return None
        innermost = frames[self._watched.ident or 0]
        modules = (str(f.f_globals.get("__name__")) for f, _ in traceback.walk_stack(innermost))
        if doing == "training" or any(module.startswith(_DEVICE_CODE) for module in modules):
            return innermost, innermost.f_lasti, progress
        return None

    def _end(self, frame: FrameType, waited: float, stop: signal.Signals | None) -> None:
        message = (
            f"The devices made no progress for {waited:.0f} s while {phases.current()[0]}, so the "
            f"trainer exits{f' on {stop.name}' if stop else ''} without saving. The same command "
            "goes on from the last checkpoint. If they are only slow, raise run.stall_minutes."
        )
        try:
            log.debug("It was waiting in:\n%s", "".join(traceback.format_stack(frame)))
            log.error("%s", message)
            if self._report:
                self._report(message)
        finally:
            os._exit(128 + stop if stop else 1)
