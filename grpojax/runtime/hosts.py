"""The trainer's processes, one for each host, and how they agree.

They talk through the key-value store of `jax.distributed`'s coordinator. That takes no device, so
one thread can agree with the other hosts while another trains. Whoever reaches its port can write
to that store, so nothing is unpickled unless a host has signed it.
"""

import hmac
import itertools
import pickle
import secrets
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np

from grpojax.errors import Refusal, RunFailure
from grpojax.runtime.masking import describe
from grpojax.runtime.phases import phase

T = TypeVar("T")
WAITING = "waiting for the other hosts"
_PIECE_BYTES = 2**22
"""Larger messages are slower for each byte, and none may pass 2 GiB."""
_SIGNATURE_BYTES = 32
_FOR_EVER_MS = 2**40
"""A dead host is found by its missing heartbeat, on which JAX ends the other processes."""
_MAIN_KEYS = map("grpojax/{}".format, itertools.count())
_keys: ContextVar[Iterator[str]] = ContextVar("keys", default=_MAIN_KEYS)
"""Each gather takes the next, so the hosts' calls meet by their order."""


@dataclass(frozen=True)
class Hosts:
    """This process's place among all. Process 0 leads: it scores rewards and writes the logs.

    All hosts make the same calls in the same order, on the main thread or in work that is `apart`.
    """

    index: int = 0
    count: int = 1

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` everywhere and give all the results. If one fails, all do."""
        if self.count == 1:
            return [work()]
        outcome: object
        try:
            outcome = work()
        except (Refusal, RunFailure) as failure:
            outcome = type(failure)(f"Process {self.index}: {failure}")
        except OSError as error:
            outcome = RunFailure(f"Process {self.index}: {error}")
        sent, is_main = pickle.dumps(outcome), _keys.get() is _MAIN_KEYS
        try:
            # The phase is the main thread's, and the watchdog rests during this one.
            with phase(WAITING, is_announced=False) if is_main else nullcontext():
                payloads = self._exchange(sent)
        except (ValueError, RuntimeError) as error:  # JAX raises either for a broken connection.
            raise RunFailure(
                f"Process {self.index} lost another host: {error!s:.300}\nSee the others' logs, "
                "and start all again to go on from the last checkpoint."
            ) from None
        outcomes = list(map(pickle.loads, payloads))
        for found in outcomes:
            if isinstance(found, Refusal | RunFailure):
                raise found
        return outcomes

    def agree_on(self, value: Callable[[], Hashable]) -> bool:
        """Tell whether all make the same value. A host that is alone need not make it."""
        return self.count == 1 or len(set(self.gather(value))) == 1

    def meet(self) -> None:
        """Wait for all, however long they take over their data. Starting the devices would not."""
        if self.count > 1:
            with phase(WAITING, is_announced=False):
                _store().wait_at_barrier(next(_keys.get()), _FOR_EVER_MS)

    def lead(self, work: Callable[[], T]) -> T:
        """Run `work` on the leader, and give its result to all."""
        return self.gather(lambda: work() if self.index == 0 else None)[0]  # type: ignore[return-value]

    def apart(self, work: Callable[[], T]) -> Callable[[], T]:
        """Give `work` an order of calls of its own, so that another thread can run it, once.

        Whatever it raises here, the same work on the other hosts fails at its next call.
        """
        if self.count == 1:
            return work
        _secret()  # Its first use takes the devices.
        keys = map(f"{next(_keys.get())}.{{}}".format, itertools.count())

        def run() -> T:
            _keys.set(keys)
            try:
                return work()
            except BaseException as error:
                failure = RunFailure(f"Process {self.index}: {describe(error)}")
                with suppress(RuntimeError):
                    _write(f"{next(keys)}/{self.index}", pickle.dumps(failure))
                raise

        return lambda: Context().run(run)

    def _exchange(self, payload: bytes) -> list[bytes]:
        """All-gather. The last host to have read everything deletes it."""
        key = next(_keys.get())
        _write(f"{key}/{self.index}", payload)
        payloads = [payload if n == self.index else _read(f"{key}/{n}") for n in range(self.count)]
        if _store().key_value_increment(f"{key}/readers", 1) == self.count:
            _store().key_value_delete(key)
        return payloads


ALONE = Hosts()


def without_gzip() -> AbstractContextManager[object]:
    """Surround `jax.distributed.initialize`, which in JAX 0.10 and 0.11 compresses every message.

    For a step's tokens, that takes some thirty times as long as sending them.
    """
    from jaxlib import _jax

    connect = _jax.get_distributed_runtime_client

    def plainly(*arguments: Any, **options: Any) -> Any:
        return connect(*arguments, **options | {"use_compression": False})

    return patch.object(_jax, "get_distributed_runtime_client", plainly)


def _store() -> Any:
    """Give the coordinator's client. JAX has no public name for it, and orbax uses this one."""
    from jax._src.distributed import global_state

    return global_state.client


@cache
def _secret() -> bytes:
    """Have the leader's random bytes sent by way of the devices, once."""
    from jax.experimental.multihost_utils import process_allgather

    return bytes(process_allgather(np.frombuffer(secrets.token_bytes(32), np.uint8))[0])


def _signature(key: str, piece: bytes) -> bytes:
    """The key is signed too, so that no piece can be moved to another call."""
    return hmac.digest(hmac.digest(_secret(), key.encode(), "sha256"), piece, "sha256")


def _write(key: str, payload: bytes) -> None:
    """Store it in pieces, of which only the last is short, or even empty."""
    for start in range(0, len(payload) + 1, _PIECE_BYTES):
        name, piece = f"{key}/{start}", payload[start : start + _PIECE_BYTES]
        _store().key_value_set_bytes(name, _signature(name, piece) + piece)


def _read(key: str) -> bytes:
    pieces: list[bytes] = []
    while not pieces or len(pieces[-1]) == _PIECE_BYTES:
        name = f"{key}/{len(pieces) * _PIECE_BYTES}"
        signed = _store().blocking_key_value_get_bytes(name, _FOR_EVER_MS)
        pieces.append(signed[_SIGNATURE_BYTES:])
        if not hmac.compare_digest(signed[:_SIGNATURE_BYTES], _signature(name, pieces[-1])):
            raise RunFailure(
                "The coordinator holds a message that no host of this run has signed. Keep its "
                "port on a private network."
            )
    return b"".join(pieces)
