"""Playing a round's episodes side by side, so that tools run while the engine samples.

The leading host runs the environments, as coroutines on a thread of their own. Every host drives
its engines by the orders that the leader takes from the `Desk`.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from grpojax.awaiting import begun
from grpojax.engines.engine import Engine, Future, Request, SamplingSettings
from grpojax.environments.calling import Caller
from grpojax.environments.instance import Instance
from grpojax.errors import RunFailure
from grpojax.planning.plan import Plan
from grpojax.rollout.desk import Desk
from grpojax.rollout.episode import Episode
from grpojax.samples import Completion, Group

T = TypeVar("T")
_POLL_SECONDS = 0.1
log = logging.getLogger(__name__)


class Episodes:
    """Plays one round at a time, whose instances stay open until they have been scored.

    Setting `abandoned` must make `poll`, and the engine's own, raise.
    """

    def __init__(
        self, plan: Plan, engine: Engine, poll: Callable[[], None], abandoned: threading.Event
    ) -> None:
        self._plan, self._engine, self._poll, self._abandoned = plan, engine, poll, abandoned
        self._hosts, self._config = plan.hardware.hosts, plan.config.environment
        self._lockstep = plan.config.rollout.lockstep is True
        self._thread = futures.ThreadPoolExecutor(1, "rollout")
        self._groups: list[list[Episode]] = []
        self._tasks: list[asyncio.Task[Any]] = []
        self._playing: futures.Future[list[list[Completion]]] | None = None
        self._warned: set[str] = set()

    def submit(
        self, groups: Sequence[Group], sampling: SamplingSettings, seed: Callable[..., int]
    ) -> Future:
        """Play when the result is asked for, or at once where that overlaps with training.

        Several hosts cannot overlap, since two threads would mix up their collective calls.
        """
        play = partial(self._play, groups, sampling, seed)
        is_apart = self._plan.memory_plan.placement.layout == "separate"
        if not (is_apart and self._plan.config.rollout.max_staleness and self._hosts.count == 1):
            return Future(play)
        return Future(partial(self._result, self._thread.submit(play)))

    @contextmanager
    def with_instances(self, groups: Sequence[Group]) -> Iterator[list[Group]]:
        """Lend each completion its user's object, for reward functions, and then close them all."""
        yield [
            replace(
                group,
                completions=tuple(
                    replace(completion, instance=episode.instance.own)
                    for completion, episode in zip(group.completions, episodes, strict=True)
                ),
            )
            for group, episodes in zip(groups, self._groups, strict=True)
        ]
        self._close_instances()

    def close(self) -> None:
        """Give up any round in play, and close its instances."""
        self._abandoned.set()
        self._thread.shutdown()
        if self._playing:
            self._playing.cancel()
        self._close_instances()

    def _play(
        self, groups: Sequence[Group], sampling: SamplingSettings, seed: Callable[..., int]
    ) -> list[list[Completion]]:
        desk = Desk(len(groups) * sampling.group_size, self._lockstep, self._check)
        if self._hosts.index == 0:
            self._groups = self._seated(groups, sampling.group_size, seed)
            self._playing = begun(self._play_all(desk, sampling.max_new_tokens), "episodes")
        with self._engine.turns(sampling, self._lockstep) as exchange:
            ended: dict[int, Completion] = {}
            while orders := self._hosts.lead(partial(desk.orders, ended)):
                ended = exchange(*orders)
        return self._hosts.lead(self._outcome)

    def _seated(
        self, groups: Sequence[Group], size: int, seed: Callable[..., int]
    ) -> list[list[Episode]]:
        most = self._config.max_parallel_calls
        room = asyncio.Semaphore(most) if most else None

        def episode(number: int, group: Group, place: int) -> Episode:
            caller = Caller(self._config.timeout_seconds, room)
            instance = Instance(self._plan.catalog, group.prompt.row, caller, self._warn_once)
            own_seed = partial(seed, group.draw, place)
            return Episode(self._plan, instance, group.prompt, number * size + place, own_seed)

        return [[episode(n, g, place) for place in range(size)] for n, g in enumerate(groups)]

    async def _play_all(self, desk: Desk, limit: int) -> list[list[Completion]]:
        blank = Completion.unsampled([], self._engine.version or 0, self._engine.epoch)

        async def play(group: list[Episode]) -> list[Completion]:
            """Episodes with equal prompts ask together, so that their prompt is computed once."""
            await self._together(episode.reset() for episode in group)
            sharing: dict[bytes, list[Episode]] = {}
            for episode in (episode for episode in group if not episode.failure):
                sharing.setdefault(episode.prompt.ids.tobytes(), []).append(episode)
            first: dict[Episode, asyncio.Future[Completion]] = {}
            for alike in sharing.values():
                seeds, numbers = tuple(e.seed() for e in alike), tuple(e.number for e in alike)
                turns = desk.ask(Request(alike[0].prompt.ids, seeds, (), numbers))
                first.update(zip(alike, turns, strict=True))
            return await self._together(e.play(first.get(e), desk, limit, blank) for e in group)

        return await self._together(map(play, self._groups))

    async def _together(self, work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        """Keep the tasks, as those that outlive a failure or a signal have to be ended."""
        self._tasks += (tasks := list(map(asyncio.create_task, work)))
        return await asyncio.gather(*tasks)

    def _outcome(self) -> list[list[Completion]]:
        assert self._playing
        groups = self._result(self._playing)
        failures = [episode.failure for group in self._groups for episode in group]
        if failures and all(failures):
            raise RunFailure(
                f"The environment failed in all {len(failures)} episodes. {failures[0]}"
            )
        for failure in filter(None, failures):
            advice = "Such episodes get no reward, and are not trained on."
            self._warn_once(failure.partition(" ")[0], f"{failure} {advice}")
        return groups

    def _check(self) -> None:
        self._poll()
        if self._playing and self._playing.done():
            self._playing.result()

    def _result(self, future: futures.Future[Any]) -> Any:
        while not futures.wait([future], _POLL_SECONDS).done:
            self._poll()
        return future.result()

    def _close_instances(self) -> None:
        async def close(instances: list[Instance]) -> None:
            tasks, self._tasks = self._tasks, []
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.gather(*(instance.close() for instance in instances))

        groups, self._groups, self._playing = self._groups, [], None
        begun(
            close([episode.instance for group in groups for episode in group]), "episodes"
        ).result()

    def _warn_once(self, what: str, message: str) -> None:
        """Show the first failure of each tool or method. The log file has them all."""
        log.log(logging.DEBUG if what in self._warned else logging.WARNING, "%.1000s", message)
        self._warned.add(what)
