"""From scored groups to training samples, with one short file for each way of giving credit.

An `Algorithm` decides each token's advantage, and may ask `forward` for log-probabilities or
values to do so. A preset in the config picks one of these files through `algorithm.kind`, and
sets the loss that `settings` hands to the learner.
"""

from grpojax.algorithms.actor_critic import ActorCritic
from grpojax.algorithms.algorithm import Algorithm
from grpojax.algorithms.distillation import Distillation
from grpojax.algorithms.dpo import Dpo
from grpojax.algorithms.group_baseline import GroupBaseline
from grpojax.algorithms.reward_model import RewardModeling
from grpojax.algorithms.supervised import Supervised

ALGORITHMS: dict[str, type[Algorithm]] = {
    "group_mean": GroupBaseline,
    "leave_one_out": GroupBaseline,
    "value": ActorCritic,
    "teacher": Distillation,
    "sft": Supervised,
    "dpo": Dpo,
    "reward_model": RewardModeling,
}
"""By `algorithm.kind`."""
