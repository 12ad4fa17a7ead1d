"""The parts that sample and score, built from a plan."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from pathlib import Path

from jax.sharding import Mesh

from grpojax.engines.engine import SamplingSettings
from grpojax.environments.tool_loop import Chat
from grpojax.errors import Interrupted
from grpojax.placement.sampling import for_training, for_validation
from grpojax.planning.episodes import longest_prompt
from grpojax.planning.model_files import ModelFiles
from grpojax.planning.plan import Plan
from grpojax.records.folder import RunFolder
from grpojax.records.sample_lines import completion_lines
from grpojax.rewards.conventions import Position
from grpojax.rewards.runner import RewardRunner
from grpojax.rollout.agents import Agents, AgentSettings
from grpojax.rollout.sampler import Sampler
from grpojax.rollout.scheduler import Scheduler
from grpojax.rollout.scorer import Play, Scorer
from grpojax.rollout.single_turns import SingleTurns
from grpojax.rollout.validation import validate
from grpojax.runtime.meters import Meters
from grpojax.training.build.engines import start_engine, stop_strings
from grpojax.types import Group, SourceState


class Rollout:
    """Starts the engine and the reward functions. `stack` ends them, and any episodes.

    Where the engine and the learner share devices, sampling is done inside `engines_turn`.
    """

    def __init__(
        self,
        plan: Plan,
        files: ModelFiles,
        mesh: Mesh,
        logs: Path,
        check_stop: Callable[[], None],
        stack: ExitStack,
    ) -> None:
        config, memory, hosts = plan.config, plan.memory_plan, plan.hardware.hosts
        abandoned, layout = threading.Event(), memory.placement.layout

        def check_wanted() -> None:
            check_stop()
            if abandoned.is_set():  # Episodes are still being played on another thread.
                raise Interrupted("the end of the run", 1)

        self.meters = stack.enter_context(closing(Meters(memory.peak_operations)))
        self.engine = stack.enter_context(
            closing(start_engine(plan, mesh, files.model, logs, check_wanted))
        )
        rewards = RewardRunner(plan.rewards, logs, check_stop, self.meters.add)
        self.rewards = stack.enter_context(closing(rewards))
        if layout == "resident":
            self.engine.wake()  # vLLM measures the GPU as it starts, and would count our arrays.
        self.engines_turn: Callable[[], AbstractContextManager[None]] = nullcontext
        self.sampler = Sampler(self.engine, config.run.seed, config.rollout.stop, hosts)
        start = Position(0, plan.steps, len(plan.train) / config.rollout.prompts_per_step)
        self.scorer = Scorer(
            self.rewards, plan.renderer.texts, plan.pass_reward, self.meters, start, hosts
        )
        self._plan, self._agents = plan, None
        self._stop_strings = stop_strings(config, files.model)
        self._overlaps = layout == "separate" and config.rollout.max_staleness > 0
        if plan.parser:
            positions = memory.architecture.spec.max_positions
            chat = Chat(plan.catalog, plan.tokenizer, plan.renderer, plan.parser, positions)
            settings = AgentSettings(
                lockstep=config.rollout.lockstep is True,
                overlaps=self._overlaps,
                in_waves=bool(config.environment.factory)
                and any(reward.needs_instances for reward in plan.rewards),
                keeps_instances=any(reward.takes_instances for reward in plan.rewards)
                and not config.rollout.is_sliced,  # No checkpoint could hold them.
                validates_between_slices=config.rollout.is_sliced and bool(plan.validation),
                gpus=len(plan.hardware.gpus) * hosts.count,
            )
            agents = Agents(
                self.sampler, self.scorer, chat, settings, check_wanted, abandoned, plan.agent
            )
            self._agents = stack.enter_context(closing(agents))

    def play(self, sampling: SamplingSettings, slice_tokens: int | None = None) -> Play:
        """Give the way in which this run's groups are sampled."""
        if self._agents:
            return self._agents.play(sampling, slice_tokens)
        return SingleTurns(self.sampler, self.scorer, sampling, slice_tokens, self._stop_strings)

    def scheduler(self, state: SourceState) -> Scheduler:
        """Make a scheduler that goes on from there."""
        config = self._plan.config
        slice_tokens = config.rollout.round_tokens if config.rollout.is_sliced else None
        return Scheduler(
            config,
            state,
            draw=self._plan.data.draw,
            sampler=self.sampler,
            play=self.play(for_training(self._plan.memory_plan), slice_tokens),
            scorer=self.scorer,
            overlaps=self._overlaps,
            engines_turn=lambda: self.engines_turn(),
            store_dropped=self._store_dropped,
        )

    def validate(self, step: int) -> tuple[list[Group], dict[str, float]]:
        """Score each distinct held-out row, with the weights that the engine has."""
        plan = self._plan
        prompts = list({(p.row.source, p.row.id): p for p in plan.validation}.values())
        longest = longest_prompt(plan.config, plan.validation)
        play = self.play(for_validation(plan.memory_plan, len(prompts), longest))
        named, weights = plan.config.validation.pass_reward, plan.data.validation_weights
        with self.engines_turn(), self.meters("validation"):
            return validate(prompts, play, self.scorer, step, named, weights)

    def _store_dropped(self, groups: Sequence[Group], step: int) -> str:
        folder, name = RunFolder(self._plan.config.run.dir), f"samples/dropped_{step:06}.jsonl"
        self._plan.hardware.hosts.lead(lambda: folder.write(name, completion_lines(groups)))
        return str(folder.path / name)
