"""The working parts of a run, built from its plan: the engine, the learner and the collector."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

from grpojax.errors import RunFailure
from grpojax.learner.learner import Learner
from grpojax.learner.logprobs import Scorer
from grpojax.learner.packing import Shapes
from grpojax.models.attention import least_block
from grpojax.models.fused_attention import choose_kernel
from grpojax.models.loading import load
from grpojax.models.sharding import make_mesh
from grpojax.models.tensors import Params
from grpojax.placement import gpus
from grpojax.records import checkpoints
from grpojax.rewards.judge import Judge
from grpojax.rollout.launching import start_engine
from grpojax.training.collector import Collector
from grpojax.training.meters import Meters
from grpojax.training.plan import Plan, Source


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
        config, budget = plan.config, plan.budget
        if config.rollout.offload:
            self._probe("vLLM went to sleep", self.engine.wake, self.engine.sleep)
        kernel = choose_kernel(budget.architecture.spec, budget.architecture.dtype)
        scorer = Scorer(
            budget.architecture,
            self.mesh,
            config.rollout.temperature,
            kernel,
            rematerialize=bool(config.train.rematerialize),
            every_loop=config.algorithm.objective == "rltt",
            entropy_gradient=config.algorithm.entropy_coef > 0,
            block=least_block(budget.longest),
        )
        shapes = Shapes.of(
            budget.placement.fsdp, int(config.train.microbatch_tokens), budget.longest, bool(kernel)
        )
        self.learner = Learner(config, scorer, shapes, self.initial_weights(), poll)
        if config.rollout.offload:
            with ExitStack() as parked:
                self._probe(
                    "the trainer's state left",
                    lambda: None,
                    lambda: parked.enter_context(self.learner.offloaded()),
                )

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
        return self._engine_alone() if self._plan.config.rollout.offload else nullcontext()

    @contextmanager
    def _engine_alone(self) -> Iterator[None]:
        with self.learner.offloaded():
            try:
                with self.meters("publish"):
                    self.engine.wake()
                yield
                self.engine.sleep()
            except BaseException:
                self.engine.close()  # The state must fit on the devices again, to be saved.
                raise

    def _probe(
        self, what: str, prepare: Callable[[], object], release: Callable[[], object]
    ) -> None:
        """See the GPUs' free memory really rise."""
        shared = self._plan.budget.placement.trainer
        prepare()
        before = gpus.free_bytes(shared)
        release()
        freed = gpus.free_bytes(shared) - before
        if shared and freed < self._plan.budget.memory(64, True).weights // 2:
            raise RunFailure(
                f"rollout.offload does not work here: when {what}, only {freed / gpus.GIB:.2f} GB "
                "came free. Try XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async, or a layout without "
                "offload."
            )
