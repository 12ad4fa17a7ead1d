"""The source of batches, the algorithm and the learner of a run, built from its plan."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from grpojax.algorithms import ALGORITHMS
from grpojax.algorithms.distillation import teacher_kl
from grpojax.algorithms.settings import learner_settings, loss_of, minibatches_of
from grpojax.algorithms.supervised import Supervised
from grpojax.learner.kernels import agreed_kernels
from grpojax.learner.learner import Learner
from grpojax.models.loading import load
from grpojax.planning.model_files import ModelFiles
from grpojax.planning.plan import Plan
from grpojax.planning.stages import TEACHER
from grpojax.records import checkpoints
from grpojax.records.progress import Progress
from grpojax.runtime.buckets import Place
from grpojax.runtime.meters import Meters
from grpojax.training.build.frozen_models import load_frozen, load_reward_models
from grpojax.training.build.rollout import Rollout
from grpojax.training.colocation import engines_turn, prepare_turns
from grpojax.training.dataset_source import BatchSource, DatasetSource, validate_by_loss
from grpojax.types import Group, SourceState


class TrainerParts:
    """Starts any engine and loads the initial model. `stack` ends whatever is started here."""

    def __init__(
        self,
        plan: Plan,
        files: ModelFiles,
        logs: Path,
        check_stop: Callable[[], None],
        stack: ExitStack,
    ) -> None:
        config, memory, hosts = plan.config, plan.memory_plan, plan.hardware.hosts
        architecture, placement = memory.architecture, memory.placement
        mesh = placement.mesh.build()
        self._plan, self.rollout = plan, None
        if not placement.has_engine:
            self.meters = stack.enter_context(closing(Meters(memory.peak_operations)))
        else:
            self.rollout = rollout = Rollout(plan, files, mesh, logs, check_stop, stack)
            self.meters = rollout.meters
            if placement.sleeps:
                hosts.gather(lambda: prepare_turns(rollout.engine, placement))
                rollout.engines_turn = lambda: engines_turn(
                    rollout.engine, self.learner, placement, self.meters
                )
            load_reward_models(plan, files, mesh, check_stop, rollout.rewards)
        teacher = None
        if frozen := memory.frozen.get(TEACHER):
            teacher = load_frozen(
                frozen, files.frozen[TEACHER], mesh, hosts, check_stop, memory.choose()[0]
            )
        kernels = agreed_kernels(memory.kernels(), architecture.spec, hosts)
        shapes, settings = memory.shapes(kernels), learner_settings(config)
        if config.run.own_loop:  # Its loss may change, and its data be far below the bounds.
            smaller = () if placement.trainer else range(192, shapes.sizes[0] - 127, 128)
            shapes = replace(shapes, sizes=(*smaller[:4], *shapes.sizes))
            settings = replace(settings, lazy_updates=None)
        self.learner: Learner = Learner(
            memory.forward(mesh, kernels),
            shapes,
            settings,
            load(architecture, files.weights(architecture), mesh, config.run.seed),
            check_stop,
            teacher,
        )
        self.algorithm = ALGORITHMS[config.algorithm.kind](
            config, self.learner.forward, plan.data.teacher_context
        )
        self.loss, self.minibatches = loss_of(config), minibatches_of(config)
        self.max_logprob_gap = float(config.rollout.max_logprob_gap)
        self.source = self._source_from(SourceState())

    def restore(self, checkpoint: Place, progress: Progress) -> None:
        """Take a checkpoint's state, without ever holding two."""
        shapes = checkpoints.shapes_of(self.learner.arrays)
        self.learner.arrays = {}
        self.learner.arrays = checkpoints.restore(checkpoint, shapes)
        self.algorithm.restore(progress.algorithm)
        self.source = self._source_from(progress.source)

    def validate(self, step: int) -> tuple[list[Group], dict[str, float]]:
        """Judge the current weights on the held-out rows: by sampling, or else by their loss."""
        config, forward = self._plan.config, self.learner.forward
        groups: list[Group] = []
        if self.rollout:
            self.source.publish(self.learner.policy, version=step)
            groups, metrics = self.rollout.validate(step)
            if config.algorithm.teacher:
                with self.meters("validation"):
                    limit, context = config.rollout.max_new_tokens, self._plan.data.teacher_context
                    metrics |= teacher_kl(forward, groups, limit, context)
        else:
            assert isinstance(self.algorithm, Supervised)
            with self.meters("validation"):
                metrics = validate_by_loss(self._plan.data, self.algorithm, step)
        self.learner.take_counts()  # This was no step's work.
        return groups, metrics

    def progress_after(self, before: Progress, was_useful: bool) -> Progress:
        """Say where the run stands after one more step."""
        return replace(
            before,
            source=self.source.state(),
            step=before.step + 1,
            useful_updates=before.useful_updates + was_useful,
            algorithm=self.algorithm.state(),
        )

    def _source_from(self, state: SourceState) -> BatchSource:
        if self.rollout:
            return self.rollout.scheduler(state)
        return DatasetSource(self._plan.data, self._plan.config.rollout.prompts_per_step, state)
