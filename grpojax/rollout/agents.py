"""Playing a round's episodes side by side, so that tools run while the engine samples.

The leading host runs the agents, as coroutines on a thread of their own. Every host drives its
engines by the orders that the leader's `Sampler` gives.
"""

import logging
import math
import resource
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from grpojax.chat.requests import Requests
from grpojax.engines.engine import SamplingSettings
from grpojax.environments import children
from grpojax.environments.adapters import openenv
from grpojax.environments.calling import Caller, Calls
from grpojax.environments.instance import Instance
from grpojax.environments.own_agent import OwnAgent
from grpojax.environments.tool_loop import Chat, ToolLoop
from grpojax.errors import Refusal
from grpojax.rollout.attendance import Slice
from grpojax.rollout.client import Client, Service
from grpojax.rollout.players import NewPlayer, OwnPlayer, Player
from grpojax.rollout.sampler import Sampler
from grpojax.rollout.scorer import Play, Scorer
from grpojax.rollout.table import Seat, Table
from grpojax.runtime.awaiting import begun
from grpojax.types import Episode, Group, Prompt

_POLL_SECONDS = 0.1
_LEAST_AUTO, _AUTO_FOR_A_GPU, _FILES_AN_EPISODE = 256, 128, 4
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AgentSettings:
    """`overlaps` says that the engine can sample while the learner trains, on its own GPUs.

    Users' objects are kept if a reward function is given them. One that names `environments` needs
    them open. Then a round is played `in_waves`, each scored and closed before the next begins.
    """

    lockstep: bool = True
    overlaps: bool = False
    in_waves: bool = False
    keeps_instances: bool = False
    validates_between_slices: bool = False
    gpus: int = 0


class Agents:
    """Plays one round at a time, with at most `environment.max_episodes` live.

    The player is the user's `agent`, or else the tool loop. Setting `abandoned` must make
    `check_stop`, and the engine's own, raise.
    """

    def __init__(
        self,
        sampler: Sampler,
        scorer: Scorer,
        chat: Chat,
        settings: AgentSettings,
        check_stop: Callable[[], None],
        abandoned: threading.Event,
        agent: OwnAgent | None = None,
    ) -> None:
        self._sampler, self._scorer, self._chat, self._settings = sampler, scorer, chat, settings
        self._check_stop, self._abandoned = check_stop, abandoned
        self._hosts, self._config = scorer.hosts, chat.catalog.config
        self._calls = Calls(self._config.timeout_seconds, self._config.max_parallel_calls)
        self._thread = futures.ThreadPoolExecutor(1, "rollout")
        self._warned: set[str] = set()
        self._tables: list[Table] = []
        self._new_player: NewPlayer = self._tool_loop
        with ExitStack() as stack:
            stack.enter_context(children.ended_with_the_run())
            if agent:
                self._hosts.lead(partial(self._serve, agent, stack))
            self._most, self._is_a_limit = self._hosts.lead(self._most_live)
            self._stack = stack.pop_all()

    def play(self, sampling: SamplingSettings, slice_tokens: int | None = None) -> Play:
        """Give a way to play rounds, in each of which an episode samples at most `slice_tokens`.

        It gets the same share of its turns, or one of many short turns would hold up the round with
        its tools. Episodes that wait for a slice stay live, so validation has places of its own.
        """
        places, each = self._most, Slice()
        if slice_tokens:
            turns = math.ceil(self._config.max_turns * slice_tokens / sampling.max_new_tokens)
            each = Slice(slice_tokens, turns)
        if self._is_a_limit and self._settings.validates_between_slices:
            reserved = max(places // 4, 1)
            places = max(places - reserved, 1) if slice_tokens else reserved
        chat, in_waves = self._chat, self._settings.in_waves
        tokenizer = chat.tokenizer.inner.backend_tokenizer
        service = Service(self._sampler.twin(), sampling, chat.positions, tokenizer)
        self._tables.append(table := Table(service, self._new_player, places, in_waves, self._lost))

        def start(groups: Sequence[Group], steps_done: int) -> Callable[[], list[Group]]:
            """Play when the result is asked for, or at once where that overlaps with training."""
            play = partial(self._play, table, groups, steps_done, each)
            if self._settings.overlaps:
                # An episode's error must reach all hosts, so it is the other thread's to raise.
                playing = self._thread.submit(self._hosts.apart(play))
                return partial(self._result, playing, self._check_stop)
            return play

        return start

    def close(self) -> None:
        """Give up the episodes in play, close their instances, and kill what they have started."""

        async def stop() -> None:
            self._calls.stop()
            for table in self._tables:
                await table.close()

        self._abandoned.set()
        self._thread.shutdown()
        with self._stack, children.marking():
            begun(stop(), "episodes").result()

    def _serve(self, agent: OwnAgent, stack: ExitStack) -> None:
        from grpojax.rollout.endpoint.server import Endpoint  # aiohttp takes long to import.

        chat, config = self._chat, self._config
        requests = Requests(chat.tokenizer, chat.renderer.stop_ids, config.parser)
        endpoint = Endpoint(config.host, config.port)
        begun(endpoint.start(), "episodes").result()
        stack.callback(lambda: begun(endpoint.close(), "episodes").result())
        self._new_player = partial(OwnPlayer, agent, endpoint, requests, config, self._calls)

    def _tool_loop(self, client: Client, prompt: Prompt) -> Player:
        catalog, caller = self._chat.catalog, Caller(self._calls)
        own = client.log, client.aside, self._chat.tokenizer.vision
        instance = Instance(catalog, prompt.row, caller, self._say_once, *own)
        return ToolLoop(self._chat, instance, client, prompt)

    def _most_live(self) -> tuple[int, bool]:
        """Also tell whether that is a limit of the user's or a server's, and no guess of ours."""
        config, settings = self._config, self._settings
        wanted = config.max_episodes
        wanted = _auto_episodes(settings.gpus, len(config.mcp)) if wanted == "auto" else wanted
        if not config.openenv:
            return wanted, config.max_episodes != "auto"
        most = begun(openenv.capacity(config, wanted), "episodes").result()
        if most < wanted:
            log.info("The OpenEnv server has room for %d episodes at once.", most)
        if most == 1 and settings.validates_between_slices:
            raise Refusal(
                "environment.openenv: an episode keeps its session from slice to slice, so "
                "validation needs a second. Raise the server's max_concurrent_envs."
            )
        return most, True

    def _play(self, table: Table, groups: Sequence[Group], step: int, each: Slice) -> list[Group]:
        size, played = table.service.sampling.group_size, []
        seats = [
            Seat(max(group.draw, ~group.draw) * size + place, group, place)
            for group in groups
            for place in range(size)
            if not (group.episodes and group.episodes[place].finish_reason)
        ]
        if len(seats) > table.places and not self._is_a_limit:
            message = f"At most {self._most} episodes are live at once: environment.max_episodes."
            self._say_once("max_episodes", message, logging.INFO)
        wave = (self._most // size * size or self._most) if self._settings.in_waves else len(seats)
        with children.marking():
            for first in range(0, len(seats), max(wave, 1)):
                played += self._play_wave(table, seats[first : first + wave], step, each)
        grown = self._grouped(table, seats, played)
        table.objects.clear()
        self._report_failures([group for group in grown if group.is_finished])
        return grown

    def _play_wave(
        self, table: Table, seats: Sequence[Seat], step: int, each: Slice
    ) -> list[Episode]:
        def outcome() -> list[Episode]:
            played: list[Episode] = self._result(begun(table.episodes(seats), "episodes"))
            if self._settings.in_waves:
                self._scorer.score_open(self._grouped(table, seats, played), step)
                self._result(begun(table.close_players(), "episodes"))
            return played

        sampler, new = table.service.sampler, table.newcomers(seats)
        numbers = [seat.number for seat in new]
        sampler.begin(table.service.sampling, clients=numbers, live=table.places, each=each)
        if self._hosts.index == 0:
            self._result(begun(table.seat(new), "episodes"))
        sampler.finish(self._settings.lockstep, self._check)
        self._scorer.meters.add("tools", sampler.idle_seconds)
        return self._hosts.lead(outcome)

    def _grouped(
        self, table: Table, seats: Sequence[Seat], played: Sequence[Episode]
    ) -> list[Group]:
        """Give each group its episodes, and on the leading host give those their users' objects."""
        objects = table.objects if self._settings.keeps_instances else {}
        found: dict[Group, dict[int, Episode]] = defaultdict(dict)
        for seat, episode in zip(seats, played, strict=True):
            found[seat.group][seat.place] = replace(episode, instance=objects.get(seat.number))
        return [
            replace(group, episodes=tuple((dict(enumerate(group.episodes)) | new).values()))
            for group, new in found.items()
        ]

    def _lost(self, group: Group) -> None:
        self._say_once(
            "resume",
            f"{group.prompt.row.origin}: a resumed episode asked for something else than before, "
            "and went on from there. So this run no longer equals one that was never stopped.",
        )

    def _report_failures(self, groups: Sequence[Group]) -> None:
        lost = []
        for group in groups:
            origin = group.prompt.row.origin
            failures = [
                e.transcript.failure for e in group.episodes if e.transcript and e.has_failed
            ]
            for failure in failures:
                advice = "Such episodes get no reward, and are not trained on."
                self._say_once(failure.partition(" ")[0], f"{origin}: {failure} {advice}")
            if len(failures) == len(group.episodes):
                lost.append(origin)
        if lost:
            message = f"Skipped, as every episode failed: {'; '.join(lost)}."
            self._say_once(message, message)

    def _check(self) -> None:
        self._check_stop()
        self._calls.check()
        for table in self._tables:
            if table.error:
                raise table.error

    def _result(self, future: futures.Future[Any], check: Callable[[], None] | None = None) -> Any:
        while not futures.wait([future], _POLL_SECONDS).done:
            (check or self._check)()
        return future.result()

    def _say_once(self, what: str, message: str, level: int = logging.WARNING) -> None:
        """Show the first failure of each tool or method. The log file has them all."""
        log.log(logging.DEBUG if what in self._warned else level, "%.1000s", message)
        self._warned.add(what)


def _auto_episodes(gpus: int, servers: int = 0) -> int:
    """Give enough to keep the engines full, as far as each can then open a few files."""
    wanted = max(_LEAST_AUTO, _AUTO_FOR_A_GPU * gpus)
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    each = _FILES_AN_EPISODE * (1 + servers)
    return wanted if files == resource.RLIM_INFINITY else min(wanted, files // each)
