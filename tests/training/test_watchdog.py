"""Devices that never answer. Each test that ends a process has one of its own."""

import signal
import subprocess
import sys
import time

import jax
import pytest

from grpojax.runtime import phases
from grpojax.runtime.hosts import WAITING
from grpojax.training.watchdog import Watchdog
from tests import tiny

HANGING = """
import os, time, jax
from grpojax.runtime import phases

def stuck(x):
    if "HANG" in os.environ and phases.current()[0].startswith(("training", "compiling")):
        time.sleep(999)
    return x

def loss(logprobs, old_logprobs, advantages):
    x = jax.lax.stop_gradient(advantages)
    return -jax.pure_callback(stuck, x, x, vmap_method="expand_dims") * logprobs
"""
SPINNING = """
import jax
from grpojax.runtime.phases import phase
from grpojax.runtime.hosts import ALONE
from grpojax.training import stopping, watchdog

watchdog._SIGNAL_SECONDS = 1
forever = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 0, lambda x: x * x, x))
forever(0.0)
run = stopping.Stopping(None, 1, ALONE, 0)
with run.listening(), run.watching(None, print), phase("training"):
    print("waiting", flush=True)
    forever(1.0).block_until_ready()
"""


@pytest.mark.slow
def test_a_stalled_run_says_so_and_exits(job):
    (job.folder / "own.py").write_text(HANGING)
    job.edit(algorithm={"loss": "own.py:loss"}, checkpoint={"every_steps": 1})
    job.train(run__stop_after=1)
    output = tiny.finish(job.start("run", "run.stall_minutes=0.2", env={"HANG": "1"}), 1)
    status = job.run().read("status.json")
    assert status["state"] == "failed" and status["message"] in output
    assert "no progress" in output
    assert job.run().saved_steps() == [1]


@pytest.mark.slow
def test_sigterm_ends_a_wait_that_no_handler_can():
    process = tiny.grpojax_command(program=["-c", SPINNING])
    assert process.stdout.readline() == "waiting\n"
    process.terminate()
    assert "on SIGTERM" in tiny.finish(process, 128 + signal.SIGTERM)


def test_only_a_wait_for_the_devices_counts(monkeypatch):
    def napping(x):
        time.sleep(0.5)
        return x

    def is_a_stall(work):
        stalls = []
        monkeypatch.setattr(Watchdog, "_end", lambda *_: stalls.append(1))
        with Watchdog(0.2, lambda: 0, False, None).watching():
            work()
        return bool(stalls)

    def waits_for_hosts():
        with phases.phase(WAITING):
            in_jax()

    def in_jax():
        jax.eval_shape(lambda x: napping(x), 0.0)

    assert is_a_stall(in_jax)
    assert not is_a_stall(lambda: napping(0)) and not is_a_stall(waits_for_hosts)


def test_compiling_does_not_count(monkeypatch):
    def long(x):
        for number in range(300):
            x = jax.numpy.sort(x + number)
        return x + time.time() % 1  # So it is in no cache.

    lowered, stalls = jax.jit(long).lower(jax.numpy.ones(3)), set()
    monkeypatch.setattr(Watchdog, "_end", lambda _, frame, *rest: stalls.add(frame.f_code.co_name))
    with Watchdog(0.05, lambda: 0, False, None).watching():
        lowered.compile()
    assert not [name for name in stalls if "compile" in name]


COLLECTING = """
import _thread, gc, threading
from grpojax.training.watchdog import Watchdog

watchdog = Watchdog(60, lambda: 0, True, None)
for _ in range(10):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
gc.callbacks.append(lambda *_: _thread.start_new_thread(int, ()))
gc.set_threshold(1)
watchdog._place()
assert gc.isenabled()
gc.callbacks.clear()
"""


@pytest.mark.slow
def test_looking_at_the_stack_does_not_deadlock_with_a_collection_and_a_new_thread():
    subprocess.run([sys.executable, "-c", COLLECTING], timeout=60, check=True)
