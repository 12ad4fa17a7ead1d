"""The keys of the algorithm: how credit is given, and the loss."""

from typing import Annotated, Literal

from pydantic import Field

from grpojax.config.presets import PRESETS
from grpojax.config.sections import (
    Auto,
    Count,
    FunctionConfig,
    Natural,
    NonNegative,
    Positive,
    Section,
    Share,
)

Objective = Literal[
    "clip", "sequence_clip", "cispo", "dppo", "sapo", "rltt", "cross_entropy", "dpo", "reward_model"
]
ON_GIVEN_ANSWERS = {"cross_entropy": "sft", "dpo": "dpo", "reward_model": "reward_model"}
"""The objectives for rows that hold the answers, each with its preset."""


class AlgorithmConfig(Section):
    """A preset, and the choices that it is made of. Defaults shown are those of `grpo`."""

    name: Literal[tuple(PRESETS)] = "grpo"  # type: ignore[valid-type]
    """The preset. The keys below override it."""
    baseline: Literal["group_mean", "leave_one_out", "value", "none", "teacher"] = "group_mean"
    """What a reward is compared with. Under `none` (sft) and `teacher` (distill), none counts."""
    scale: Literal["group", "batch", "each_reward", "none"] = "group"
    """Divide advantages by the whole group's deviation, whiten them over the batch, or neither.

    `each_reward` normalizes each function's rewards in the group, and whitens their weighted sum.
    """
    objective: Objective = "clip"
    """The policy loss."""
    clip_low: Share = 0.2
    """The ratio's lower bound is 1 − this. Under `dppo`, how far a probability may fall."""
    clip_high: NonNegative = 0.2
    """The ratio's upper bound is 1 + this. Under `dppo`, how far a probability may rise."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Also bound the ratio from above where the advantage is negative; 3 is usual."""
    sapo_temperatures: tuple[Positive, Positive] = (1.0, 1.05)
    """SAPO's τ for positive and for negative advantages. The higher, the sooner a token fades."""
    aggregation: Literal["token_mean", "sequence_mean", "constant"] = "token_mean"
    """Average over tokens, over sequences, or over completions × `max_new_tokens`."""
    kl_coef: NonNegative = 0.0
    """The weight of KL to the initial model: in the rewards with a value head, else in the loss."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """How KL is estimated per token."""
    kl_target: Positive | None = None
    """Adapt `kl_coef` toward this KL per completion."""
    kl_horizon: Count = 10_000
    """The completions over which `kl_coef` adapts."""
    beta: Positive = 0.1
    """DPO's factor on log p − log p_reference. More keeps the policy closer to the reference."""
    teacher: str | None = None
    """A model, a run or `self`. Its log-probability, less the policy's, adds to each advantage."""
    teacher_context: str | None = None
    """With `teacher: self`, the column whose text only the teacher sees."""
    teacher_coef: NonNegative = 1.0
    """The factor on that difference."""
    teacher_revision: str | None = None
    """The teacher's hub branch, tag or commit."""
    teacher_quantize: Literal["nf4"] | None = None
    """Hold the teacher's projections in 4 bits."""
    entropy_coef: NonNegative = 0.0
    """The weight of an entropy bonus. With `entropy_target`, where that weight starts."""
    entropy_target: Positive | None = None
    """Give the bonus only after a step with at most this entropy, and adapt its weight."""
    entropy_coef_delta: Positive = 0.005
    """How far that weight rises after such a step, and falls after any other."""
    entropy_coef_max: Positive = 1.0
    """The most that it rises to."""
    importance_cap: Positive | Auto | None = "auto"
    """Caps the importance weight, p_learner / p_engine. With no cap and no mask there is none.

    `auto` is 2 with vLLM, stale samples or an episode's weight, unless a mask or DPPO bounds it.
    """
    importance_level: Literal["token", "geometric", "sequence"] = "token"
    """Weigh each token by its own ratio, or by its episode's geometric mean or product."""
    importance_mask: tuple[NonNegative, Positive] | None = None
    """`[low, high]`: the policy loss is 0 where the importance weight lies outside."""
    mask_truncated: bool = False
    """Leave completions that hit the length limit out of the loss."""
    overlong_buffer: Natural | Auto = 0
    """The last tokens before the limit, over which a penalty grows. `auto` is a fifth."""
    overlong_penalty: NonNegative = 1.0
    """That penalty at the limit."""
    dynamic_sampling: bool = False
    """Replace groups whose rewards are all equal."""
    prompts_per_round: Count | None = None
    """Prompts that each round of dynamic sampling draws; by default, as many as it has needed."""
    max_sampling_rounds: Count = 10
    """A step draws at most so many times `prompts_per_round`, or else `prompts_per_step`."""
    filter_metric: str = "reward"
    """What must differ in a group: `reward`, a function's name, or a number that one reports."""
    draw_by_difficulty: bool = False
    """Draw a row less often while its groups' rewards are all equal, down to every 16th epoch."""
    gamma: Share = 1.0
    """GAE's discount."""
    lam: Share = 0.95
    """GAE's λ."""
    value_coef: NonNegative = 0.1
    """The weight of the value loss."""
    value_clip: Positive = 0.2
    """How far a value may move within a step before its loss is clipped."""
    routing_replay: bool = True
    """With experts, the learner uses those that the engine chose, if the engine reports them."""
    router_aux_coef: NonNegative = 0.0
    """The weight of a loss that evens out the experts' load in each micro-batch."""
    loop_weights: Literal["uniform", "progressive", "exit_pdf"] = "uniform"
    """How RLTT shares credit among loops."""
    loop_alpha: NonNegative = 1.0
    """`progressive` weighs loop t by t to this power."""
    advantage: str | FunctionConfig | None = None
    """`file.py:function`, or `{function, args}`, that replaces `baseline` and `scale`."""
    loss: str | FunctionConfig | None = None
    """`file.py:function`, or `{function, args}`, that replaces `objective`."""

    @property
    def is_supervised(self) -> bool:
        """Whether the rows hold the completions, so that nothing is sampled."""
        return self.baseline == "none"

    @property
    def has_pairs(self) -> bool:
        """Whether each row holds a chosen and a rejected completion."""
        return self.objective in ("dpo", "reward_model")

    @property
    def has_critic(self) -> bool:
        """Whether a value head gives the credit."""
        return self.baseline == "value"

    @property
    def kind(self) -> str:
        """What gives the credit: the baseline, or the preset for rows that hold the answers."""
        return ON_GIVEN_ANSWERS.get(self.objective, self.baseline)

    @property
    def is_dppo(self) -> bool:
        """Whether the policy loss is DPPO's, whose ratio is to the engine."""
        return self.objective == "dppo" and not self.loss

    @property
    def is_weighted(self) -> bool:
        """Whether the policy loss is multiplied by importance weights."""
        return bool(self.importance_cap or self.importance_mask or self.is_dppo)

    @property
    def rewards_entropy(self) -> bool:
        """Whether there is an entropy bonus, now or at some later step."""
        return bool(self.entropy_coef or self.entropy_target)

    @property
    def uses_rewards(self) -> bool:
        """Whether rewards give credit. Otherwise any that are named are only logged."""
        return self.baseline not in ("none", "teacher")
