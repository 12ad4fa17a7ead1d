"""The working parts of a run, built from its plan: the engine, the learner and the collector."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path

from grpojax.learner.kernels import choose_kernel
from grpojax.learner.learner import Learner
from grpojax.models.loading import load
from grpojax.models.sharding import make_mesh
from grpojax.models.tensors import Params
from grpojax.records import checkpoints
from grpojax.rewards.judge import Judge
from grpojax.rollout.launching import start_engine
from grpojax.training.collector import Collector
from grpojax.training.meters import Meters
from grpojax.training.plan import Plan, Source
from grpojax.training.turns import engines_turn, prepare_turns


class Sampler:
    """What both training and evaluation need: devices, an engine, rewards, the initial weights."""

    def __init__(
        self, plan: Plan, source: Source, logs: Path, poll: Callable[[], None], stack: ExitStack
    ) -> None:
        config = plan.config
        placement = plan.budget.placement
        architecture = plan.budget.architecture
        self._plan, self._weights = plan, source.weights(architecture)
        self.mesh = make_mesh(placement.fsdp, placement.tensor)
        self.meters = Meters()
        stack.callback(self.meters.close)
        self.engine = start_engine(
            config,
            placement,
            architecture,
            self.mesh,
            source.model,
            plan.stop_ids,
            logs,
            plan.hardware.hosts,
            poll,
        )
        stack.callback(self.engine.close)
        judge = Judge(plan.rewards, logs, poll)
        stack.callback(judge.close)
        self.collector = Collector(plan, self.engine, judge, self.meters, self._turn)
        if placement.layout == "resident":
            # vLLM measures the GPU as it starts, and would count our arrays as its own.
            self.engine.wake()

    def initial_weights(self) -> Params:
        """Load the initial model, and let go of its files."""
        params = load(
            self._plan.budget.architecture, self._weights, self.mesh, self._plan.config.run.seed
        )
        del self._weights
        return params

    def _turn(self) -> AbstractContextManager[None]:
        return nullcontext()


class Crew(Sampler):
    """A sampler and a learner, which may have to take turns on the same devices."""

    def __init__(
        self, plan: Plan, source: Source, logs: Path, poll: Callable[[], None], stack: ExitStack
    ) -> None:
        super().__init__(plan, source, logs, poll, stack)
        budget = plan.budget
        if budget.placement.sleeps:
            plan.hardware.hosts.gather(lambda: prepare_turns(self.engine, budget.placement))
        kernel = choose_kernel(budget.kernels(), budget.architecture.spec)
        # All hosts run one program, so a kernel that fails on any is used on none.
        kernel = kernel if set(plan.hardware.hosts.gather(lambda: kernel)) == {kernel} else None
        scorer, shapes = budget.scorer(self.mesh, kernel), budget.shapes(kernel)
        self.learner = Learner(plan.config, scorer, shapes, self.initial_weights(), poll)

    def restore(self, checkpoint: Path, kl_coef: float) -> None:
        """Replace the learner's state, without ever holding two."""
        shapes = checkpoints.shapes_of(self.learner.arrays)
        self.learner.arrays = {}
        self.learner.arrays, self.learner.kl_coef = checkpoints.restore(checkpoint, shapes), kl_coef

    def publish(self, version: int) -> None:
        """Give the engine the learner's weights, unless it has them."""
        if self.engine.version != version:
            with self.meters("publish"):
                self.engine.publish(self.learner.policy, version)

    def _turn(self) -> AbstractContextManager[None]:
        if not (placement := self._plan.budget.placement).sleeps:
            return nullcontext()
        return engines_turn(self.engine, self.learner, placement, self.meters)
