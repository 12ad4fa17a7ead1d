"""The embedded engine: the trainer's own Flax model, with a paged KV cache."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from grpojax.engines.decoding import Drawn, decoding_for
from grpojax.engines.engine import Future, Request, SamplingSettings, stamped
from grpojax.engines.lanes import Lane, Sampled
from grpojax.engines.stop_strings import StopStrings
from grpojax.models.decoder import unstack
from grpojax.models.sharding import from_host, to_host
from grpojax.models.tensors import Architecture, Params
from grpojax.worker.server import Output, Tell

_ENDED_SHARE = 16
"""The host seats completions anew when one slot in this many has come free."""


class JaxEngine:
    """Refills a slot when its completion ends, and decodes fewer slots when none is waiting.

    It samples the arrays that it is given, uncopied.
    """

    def __init__(
        self,
        architecture: Architecture,
        mesh: Mesh,
        stop_ids: Collection[int],
        poll: Callable[[], None] = lambda: None,
        stop_strings: tuple[Sequence[str], str] | None = None,
    ) -> None:
        self.epoch, self.slots = 1, 0
        self.version: int | None = None
        self.params: Params = {}
        self._architecture, self._mesh, self._poll = architecture, mesh, poll
        self._stop_ids = tuple(sorted(stop_ids))
        self._stop_strings = StopStrings(*stop_strings) if stop_strings else None

    def publish(self, params: Params, version: int) -> None:
        """Make these weights the policy."""
        self.params, self.version = params, version

    def submit(
        self, requests: Sequence[Request], sampling: SamplingSettings, previews: bool = False
    ) -> Future:
        """Sample when the result is asked for: this engine cannot work while the trainer does."""
        stamp = partial(stamped, version=self.version, epoch=self.epoch)
        ended: dict[int, list[Output]] = {}
        return Future(
            lambda: list(map(stamp, self.sample(requests, sampling, ended.__setitem__))),
            lambda: {index: stamp(ended.pop(index)) for index in list(ended)},
        )

    def sample(
        self, requests: Sequence[Request], sampling: SamplingSettings, tell: Tell = lambda *_: None
    ) -> list[list[Output]]:
        """Admit requests in their order, as far as the cache has room, until all have ended."""
        params, layers = self._weights(sampling.unstacked)
        decoding = decoding_for(self._architecture, self._mesh, self._stop_ids, sampling)
        cache, widths = decoding.empty_cache(), decoding.sizes.widths
        lanes = [Lane(decoding.sizes) for _ in range(decoding.sizes.lanes)]
        if not decoding.is_compiled:  # A width that is first needed late would stall that step.
            for width in widths:
                self._poll()
                empty = self._placed([lane.slots(width) for lane in lanes])
                cache, _ = decoding.decode(params, layers, cache, empty, 0)
            decoding.is_compiled = True

        waiting = deque(requests)
        outputs: dict[int, list[Output]] = {}
        running: dict[int, list[Sampled]] = {}
        while waiting or any(lane.active for lane in lanes):
            if min(len(lane.active) for lane in lanes) < widths[-1]:
                running |= enumerate(_admitted(waiting, lanes), len(outputs) + len(running))
            while any(lane.unread for lane in lanes):
                self._poll()
                tokens = self._placed([lane.next_prefill() for lane in lanes])
                cache = jax.block_until_ready(decoding.prefill(params, layers, cache, tokens))
            self._poll()
            fullest = max(len(lane.active) for lane in lanes)
            width = next((width for width in widths if width >= fullest), widths[-1])
            seated = sum(len(lane.active[:width]) for lane in lanes)
            slots = self._placed([lane.slots(width) for lane in lanes])
            floor = seated - 1 - seated // _ENDED_SHARE
            cache, drawn = decoding.decode(params, layers, cache, slots, floor)
            self._take(Drawn(*map(to_host, drawn)), lanes)
            for index in [n for n, group in running.items() if all(c.finish_reason for c in group)]:
                outputs[index] = [one.output() for one in running.pop(index)]
                tell(index, outputs[index])
        return [outputs[index] for index in range(len(requests))]

    def _weights(self, unstacked: bool) -> tuple[Params, list[Params]]:
        architecture = self._architecture
        params = {
            name: array
            if architecture.tensors[name].is_packed
            else array.astype(architecture.dtype)
            for name, array in self.params.items()
        }
        return unstack(architecture, params, self._mesh) if unstacked else (params, [])

    def _placed(self, by_lane: list[Any]) -> Any:
        def place(*parts: Any) -> jax.Array:
            return from_host(np.stack(parts), self._mesh, "rows")

        return jax.tree.map(place, *by_lane)

    def _take(self, drawn: Drawn, lanes: list[Lane]) -> None:
        """Give the seated completions their new tokens, and retire those that end."""
        self.slots += int(drawn.steps) * drawn.counts_LT.size
        for lane, *results in zip(lanes, *drawn[1:], strict=True):
            for one, ids, logprobs, count, has_stopped in zip(lane.active, *results, strict=False):
                checked, strings = one.drawn, self._stop_strings
                one.add(ids[:count], logprobs[:count])
                if end := strings and strings.end(one.ids[: one.drawn], checked):
                    one.drawn, has_stopped = end, True
                if has_stopped or one.drawn == len(one.ids):
                    one.finish_reason = "stop" if has_stopped else "length"
            lane.retire()

    def sleep(self) -> None:
        """Do nothing: between calls this engine holds no memory of its own."""

    def wake(self) -> None:
        """Do nothing, as `sleep` does."""

    def pids(self) -> list[int]:
        """List no process."""
        return []

    def close(self) -> None:
        """Let go of the weights."""
        self.params = {}


def _admitted(waiting: deque[Request], lanes: list[Lane]) -> list[list[Sampled]]:
    """Give each next request to the emptiest lane with room. All at once make prefill full."""
    groups = []
    while waiting and (able := [lane for lane in lanes if lane.has_room(waiting[0])]):
        groups.append(min(able, key=lambda lane: len(lane.active)).admit(waiting.popleft()))
    assert any(lane.active for lane in lanes), "The cache holds a group of the greatest size."
    return groups
