"""A worker's main loop: build the object that the first message names, then call its methods."""

import gc
import importlib
import os
import socket
import sys
import traceback
from contextlib import suppress
from typing import Any

from grpojax.worker.channel import Channel


def build(reference: str, **settings: Any) -> Any:
    """Make an instance of `package.module:Class`."""
    module, _, name = reference.partition(":")
    gc.disable()  # Importing vLLM makes no garbage, and looking for some takes a quarter longer.
    try:
        imported = importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
    return getattr(imported, name)(**settings)


def serve(channel: Channel) -> None:
    """Answer each call with (True, result) or (False, the error), until the trainer hangs up.

    An object's `between_calls` is called again and again while it gives True and no call waits. If
    it raises, the worker dies.
    """
    channel.send((True, os.getpid()))
    served = None
    while True:
        while not channel.has_message() and getattr(served, "between_calls", bool)():
            pass
        name, arguments = channel.receive()
        try:
            if served is None:
                served, result = build(name, **arguments), None
            else:
                result = getattr(served, name)(**arguments)
            channel.send((True, result))
        except Exception as error:
            traceback.print_exc()
            channel.send((False, f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    control = socket.socket(fileno=int(sys.argv[1]))
    control.set_inheritable(False)
    with suppress(EOFError, ConnectionError):
        serve(Channel(control))
