"""Servers on loopback, and what scripted episodes were told."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager

from tests import agents


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(python, script):
    """Give the URL of a server, once it listens."""
    port, quiet = free_port(), {"FASTMCP_CHECK_FOR_UPDATES": "off", "OTEL_SDK_DISABLED": "true"}
    with subprocess.Popen([python, script, str(port)], env=os.environ | quiet) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def play(monkeypatch, job, *scripts, **overrides):
    """Train on these turns, and give the first step's samples."""
    agents.script(monkeypatch, job, *scripts)
    job.train(**overrides)
    return job.samples(1)


def told(sample):
    return [one["content"] for one in sample["messages"] if one["role"] != "assistant"]
