"""The JAX engine's running batch: who is waiting for pages, who is decoded, and who has ended."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from grpojax import token_sets
from grpojax.engines.engine import Request
from grpojax.engines.jax.decoding import Decoding, Drawn, Layers, Tokens
from grpojax.engines.jax.lanes import Lane, Sampled
from grpojax.engines.stop_strings import StopStrings
from grpojax.model_input import Media
from grpojax.models.images import Features, Images
from grpojax.models.sharding import from_host, to_host
from grpojax.models.tensors import Architecture, Params
from grpojax.worker.batching import Output

_ENDED_SHARE = 16
"""The host seats completions anew when one slot in this many has come free."""
_NARROW = 8


class JaxBatch:
    """Admits requests in their order, as far as the cache has room.

    It refills a slot when its completion ends, and decodes fewer slots when none is waiting. A
    kept completion has its pages until it is released, so an episode's next turn prefills only what
    the environment has added.
    """

    def __init__(
        self,
        architecture: Architecture,
        decoding: Decoding,
        weights: tuple[Params, Layers],
        mesh: Mesh,
        stop_strings: Callable[[tuple[str, ...]], StopStrings],
        check_stop: Callable[[], None],
        features_of: Callable[[list[Media]], Features],
    ) -> None:
        self._architecture, self._tower = architecture, architecture.spec.tower
        self._features_of = features_of
        self._decoding, self._weights, self._mesh = decoding, weights, mesh
        self._stop_strings, self._check_stop = lru_cache(stop_strings), check_stop
        self._cache, self._widths = decoding.empty_cache(), decoding.sizes.widths
        self._lanes = [Lane(decoding.sizes) for _ in range(decoding.sizes.lanes)]
        self._waiting: deque[Request] = deque()
        self._homes: dict[int, Lane] = {}
        self.slots, self._has_resumed = 0, False
        if not decoding.is_compiled:  # A width that is first needed late would stall that step.
            for width in self._widths:
                self._decode(width, 0)
            decoding.is_compiled = True

    @property
    def is_busy(self) -> bool:
        """Whether a completion is being decoded, or the next request could be."""
        can_go_on = any(lane.active for lane in self._lanes) or bool(self._lanes_with_room())
        is_stuck = self._waiting and not (can_go_on or self._homes)
        assert not is_stuck, "The cache holds a group of the greatest size."
        return can_go_on

    def add(self, request: Mapping[str, Any]) -> None:
        """Queue a request. One that extends a kept completion has its pages, and does not wait."""
        asked = Request(**request)
        if (lane := self._homes.get(asked.numbers[0])) and lane.is_extended_by(asked):
            lane.resume(asked)
            self._has_resumed = True
        else:
            self.release(asked.numbers)
            self._waiting.append(asked)

    def release(self, numbers: Iterable[int]) -> None:
        """Take back these completions' pages."""
        for number in numbers:
            if lane := self._homes.pop(number, None):
                lane.release(number)

    def step(self) -> dict[int, Output]:
        """Admit, prefill, and draw a few tokens for each seated completion."""
        lanes, widths = self._lanes, self._widths
        if min(len(lane.active) for lane in lanes) < widths[-1]:
            self._admit()
        while any(lane.unread for lane in lanes):
            self._check_stop()
            room = self._prefill_room()
            tokens = [lane.next_prefill(room) for lane in lanes]
            inputs = self._placed(tokens), self._images(room)
            filled = self._decoding.prefill(*self._weights, self._cache, *inputs)
            self._cache, routes = jax.block_until_ready(filled)
            self._note_routes(tokens, routes)
        fullest = max(len(lane.active) for lane in lanes)
        width = next((width for width in widths if width >= fullest), widths[-1])
        seated = sum(len(lane.active[:width]) for lane in lanes)
        drawn = self._decode(width, seated - 1 - seated // _ENDED_SHARE)
        self.slots += int(drawn.steps) * drawn.counts_LT.size
        for lane, *results in zip(lanes, *drawn[1:-2], strict=True):
            for seat in zip(lane.active, *results, strict=False):
                self._take(*seat)
        if drawn.sets is not None:
            for lane, sets_TCK, counts_T in zip(lanes, drawn.sets, drawn.counts_LT, strict=True):
                for one, sets_CK, count in zip(lane.active, sets_TCK, counts_T, strict=False):
                    one.sets.append(token_sets.from_table(sets_CK[:count]))
        ended = [(lane, one) for lane in lanes for one in lane.retire()]
        outputs = {one.number: lane.output(one) for lane, one in ended}
        self.release(one.number for _, one in ended if not one.request.keeps_cache)
        return outputs

    def _prefill_room(self) -> int:
        """Episodes come back one by one with short replies, for which a narrow call is kept."""
        whole = self._decoding.sizes.prefill_tokens
        most = max(sum(len(part.ids) for part in lane.unread) for lane in self._lanes)
        return whole // _NARROW if self._has_resumed and most <= whole // 2 else whole

    def _images(self, room: int) -> Images | None:
        """Have the tower see the images in all lanes' latest prefills."""
        if not self._tower:
            return None
        spans = [(row, span) for row, lane in enumerate(self._lanes) for span in lane.spans]
        features = self._features_of([one for _, span in spans for one in span.images()])
        images = Images.empty(self._architecture, (len(self._lanes), room))
        for row, span in spans:
            images.write(self._tower, row, *span, features)
        return jax.tree.map(lambda x: from_host(x, self._mesh, "rows"), images)

    def _shifts(self, width: int) -> jax.Array | None:
        """Give what each slot's images add to the rotary positions of the text after them."""
        if not self._tower:
            return None
        shifts = np.zeros((len(self._lanes), width), np.int32)
        for row, lane in zip(shifts, self._lanes, strict=True):
            for slot, one in enumerate(lane.active[:width]):
                row[slot] = self._tower.text_shift(one.request.media)
        return from_host(shifts, self._mesh, "rows")

    def _lanes_with_room(self) -> list[Lane]:
        return [lane for lane in self._lanes if self._waiting and lane.has_room(self._waiting[0])]

    def _admit(self) -> None:
        """Give each next request to the emptiest lane with room. All at once make prefill full."""
        while able := self._lanes_with_room():
            lane, request = min(able, key=lambda lane: len(lane.active)), self._waiting.popleft()
            lane.admit(request)
            self._homes |= dict.fromkeys(request.numbers, lane)

    def _decode(self, width: int, floor: int) -> Drawn:
        self._check_stop()
        slots = [lane.slots(width) for lane in self._lanes]
        self._cache, drawn = self._decoding.decode(
            *self._weights, self._cache, self._placed(slots), floor, self._shifts(width)
        )
        self._note_routes([one.tokens for one in slots], drawn.routes)
        return jax.device_get(drawn._replace(routes=None))

    def _note_routes(self, tokens: list[Tokens], routes: jax.Array | None) -> None:
        """A place that the call did not reach gets nonsense, and its experts from a later call."""
        if routes is not None:
            for lane, own, found in zip(self._lanes, tokens, to_host(routes), strict=True):
                lane.note_routes(own.places, found, self._decoding.experts)

    def _placed(self, by_lane: list[Any]) -> Any:
        def place(*parts: Any) -> jax.Array:
            return from_host(np.stack(parts), self._mesh, "rows")

        return jax.tree.map(place, *by_lane)

    def _take(
        self, one: Sampled, ids: np.ndarray, logprobs: np.ndarray, count: int, has_stopped: bool
    ) -> None:
        """Give a seated completion its new tokens, and see whether it has ended."""
        checked, stop = one.drawn, one.request.stop
        one.add(ids[:count], logprobs[:count])
        if end := stop and self._stop_strings(stop).end(one.ids[: one.drawn], checked):
            one.drawn, has_stopped = end, True
        if has_stopped or one.drawn == len(one.ids):
            one.finish_reason = "stop" if has_stopped else "length"
