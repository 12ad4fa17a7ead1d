"""Loading a teacher or reward models onto the trainer's devices."""

from collections.abc import Callable
from datetime import date

import jax
from jax.sharding import Mesh

from grpojax.chat.reward_text import RewardText
from grpojax.config.schema import Config
from grpojax.learner.kernels import agreed_kernels
from grpojax.learner.scoring import FrozenModel
from grpojax.models.loading import load
from grpojax.models.sharding import MeshShape
from grpojax.placement.frozen import FrozenPlan
from grpojax.placement.layouts import Placement
from grpojax.planning import frozen_files
from grpojax.planning.model_files import ModelFiles
from grpojax.planning.plan import Plan
from grpojax.planning.stages import reward_key
from grpojax.rewards.runner import RewardRunner
from grpojax.runtime.hosts import ALONE, Hosts
from grpojax.training.reward_models import RewardModel


def load_frozen(
    plan: FrozenPlan,
    files: ModelFiles,
    mesh: Mesh,
    hosts: Hosts,
    check_stop: Callable[[], None],
    learners_row: int = 0,
) -> FrozenModel:
    """Put a reward model on the mesh, or a teacher, which takes the learner's size of rows."""
    architecture = plan.architecture
    kernels = agreed_kernels(plan.kernels(), architecture.spec, hosts)
    params = load(architecture, files.weights(architecture), mesh)
    return FrozenModel(
        plan.forward(mesh, kernels), plan.shapes(learners_row, kernels), params, check_stop
    )


def load_reward_models(
    plan: Plan, files: ModelFiles, mesh: Mesh, check_stop: Callable[[], None], rewards: RewardRunner
) -> None:
    """Give the runner its reward models. The engine must have measured its GPUs first."""
    for number, reward in enumerate(plan.config.rewards):
        if model := plan.memory_plan.frozen.get(key := reward_key(number)):
            loaded = load_frozen(model, files.frozen[key], mesh, plan.hardware.hosts, check_stop)
            rewards.add_model(number, RewardModel(reward, plan.reward_texts[key], loaded))


def on_one_cpu(config: Config) -> RewardModel:
    """Load a config's first reward in float32, for `grpojax score`."""
    jax.config.update("jax_platforms", "cpu")
    config = config.changed("model", dtype="float32")
    key, files = next(iter(frozen_files.find_frozen(config, trains=False, weights=True).items()))
    model = frozen_files.read_frozen(config, key, files)
    frozen_files.check_weights([model], {key: files})
    placement = Placement("none", "none", (), (), MeshShape())
    plan = FrozenPlan(model, config, placement, prompt_tokens=0)
    text = RewardText(files.model, config.data, date.today(), None)
    loaded = load_frozen(plan, files, placement.mesh.build(), ALONE, lambda: None)
    return RewardModel(config.rewards[0], text, loaded)
