"""The episodes that are in play on the leading host, which with slices outlast a round."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from grpojax.rollout.client import Client, Service
from grpojax.rollout.players import NewPlayer, Player
from grpojax.rollout.sampler import Key
from grpojax.types import Branch, Episode, Group, Prompt, Transcript

_SIBLINGS_SECONDS = 1
"""An episode waits so long for its group's other resets, so that a prompt is computed once."""


class Seat(NamedTuple):
    """One episode of a group. Its `number` is its client's, and rises with the draws."""

    number: int
    group: Group
    place: int

    @property
    def so_far(self) -> Episode | None:
        """What earlier rounds have made of it."""
        return self.group.episodes[self.place] if self.group.episodes else None


@dataclass
class _Play:
    """It has a `player` once it has got a place."""

    client: Client
    task: asyncio.Task[Episode]
    player: Player | None = None


class Table:
    """Runs each episode as a task, `places` at once and in the order of their seats.

    A player is closed when it ends, unless all are `kept_open` until `close_players`. `objects`
    has users' objects by seat. Everything here runs on the episodes' loop.
    """

    def __init__(
        self,
        service: Service,
        new_player: NewPlayer,
        places: int,
        kept_open: bool,
        on_divergence: Callable[[Group], None],
    ) -> None:
        self.service, self.places = service, places
        self.objects: dict[int, Any] = {}
        self.error: BaseException | None = None
        self._new_player, self._kept_open = new_player, kept_open
        self._on_divergence, self._room = on_divergence, asyncio.Semaphore(places)
        self._plays: dict[int, _Play] = {}
        self._open: set[Player] = set()

    def newcomers(self, seats: Sequence[Seat]) -> list[Seat]:
        """Give those that are not in play: new ones, and after a resume all. Any thread may ask."""
        return [seat for seat in seats if seat.number not in self._plays]

    async def seat(self, seats: Sequence[Seat]) -> None:
        """Begin these episodes, as far as there are places."""
        resets: dict[Group, list[asyncio.Future[None]]] = defaultdict(list)
        for seat in seats:
            key = Key(seat.group.draw, seat.place)
            client = Client(self.service, seat.number, key, seat.so_far)
            task = asyncio.create_task(self._play(seat, client, resets[seat.group]))
            task.add_done_callback(self._note_error)
            self._plays[seat.number] = _Play(client, task)

    async def episodes(self, seats: Sequence[Seat]) -> list[Episode]:
        """At a round's end, give each episode: finished, or else as a checkpoint can hold it."""
        return await asyncio.gather(*map(self._episode, seats))

    async def close_players(self) -> None:
        """Close those that are open."""
        await asyncio.gather(*(player.close() for player in self._open))
        self._open.clear()

    async def close(self) -> None:
        """Give up every episode."""
        tasks = [play.task for play in self._plays.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.close_players()

    async def _play(
        self, seat: Seat, client: Client, resets: list[asyncio.Future[None]]
    ) -> Episode:
        async with self._room:
            player = self._plays[seat.number].player = self._new_player(client, seat.group.prompt)
            self._open.add(player)
            resets.append(was_reset := asyncio.Future[None]())
            await player.reset()
            was_reset.set_result(None)
            await asyncio.wait(resets, timeout=_SIBLINGS_SECONDS)
            finish_reason, transcript = await player.play()
            if not transcript.failure:
                self.objects[seat.number] = player.own
            if not self._kept_open:
                await player.close()
                self._open.discard(player)
        branches = [branch for branch in client.branches if len(branch.ids)]
        return Episode(
            self._dated(branches, player.prompt),
            finish_reason,
            client.epoch,
            transcript=transcript,
            prompt=player.prompt if transcript.opening else None,
        )

    async def _episode(self, seat: Seat) -> Episode:
        play = self._plays[seat.number]
        client = play.client
        if play.player and client.has_diverged():
            self._on_divergence(seat.group)
        if client.is_closed:
            await asyncio.wait([play.task])
            return self._plays.pop(seat.number).task.result()
        if play.player:
            await play.player.save()
        elif seat.so_far and seat.so_far.own_tokens:  # It was resumed with fewer places.
            return seat.so_far
        branches, log = self._dated(client.branches, seat.group.prompt), client.log.entries()
        return Episode(branches, "", client.epoch, transcript=Transcript([]), call_log=log)

    def _dated(self, branches: Sequence[Branch], prompt: Prompt) -> tuple[Branch, ...]:
        """Give at least one. A branch with no token yet counts as one of the present weights."""
        now = ((0, self.service.sampler.version or 0),)
        dated = tuple(replace(branch, versions=branch.versions or now) for branch in branches)
        return dated or (replace(Branch.given(prompt.input), versions=now),)

    def _note_error(self, task: asyncio.Task[Episode]) -> None:
        if not task.cancelled():
            self.error = self.error or task.exception()
