"""Scoring groups with a reward model on the trainer's devices."""

import numpy as np

from grpojax.chat.reward_text import RewardText, common_length
from grpojax.config.sections import RewardConfig
from grpojax.errors import Refusal, RunFailure
from grpojax.learner.sample import TrainingSample
from grpojax.learner.scoring import FrozenModel
from grpojax.rewards.conventions import Item
from grpojax.rewards.output import RewardOutput


class RewardModel:
    """A sequence classifier's logit at each text's last token."""

    def __init__(self, config: RewardConfig, text: RewardText, model: FrozenModel) -> None:
        self._config, self._text, self._model = config, text, model

    def __call__(self, groups: list[list[Item]]) -> RewardOutput:
        """Score each distinct text once, as rounding must not rank equal completions."""
        limit, cut, keys = self._model.spec.max_positions, 0, []
        samples: dict[bytes, TrainingSample] = {}
        for number, group in enumerate(groups):
            texts = [self._ids(item, limit) for item in group]
            cut += sum(len(ids) > limit for ids in texts)
            texts = [ids[-limit:] for ids in texts]
            shared = max(common_length(texts), 1)
            for ids in texts:
                sample = TrainingSample.of(number, ids[:shared], ids[shared:]).read_to_its_end()
                samples.setdefault(ids.tobytes(), sample)
                keys.append(ids.tobytes())
        values = (scores.values for scores in self._model(list(samples.values())))
        found = {key: x[-1] for key, x in zip(samples, values, strict=True) if x is not None}
        if not np.isfinite(list(found.values())).all():
            raise RunFailure(
                f"The reward model {self._config.model} gave a score that is no number."
            )
        scores: list[float | None] = [float(found[key]) for key in keys]
        return RewardOutput(scores, [{} for _ in keys], counts={"cut": cut})

    def _ids(self, item: Item, limit: int) -> np.ndarray:
        try:
            ids = self._text.ids(*item)
        except Refusal as refusal:
            raise RunFailure(str(refusal)) from None
        if len(ids) > limit and self._config.overlong == "error":
            raise RunFailure(
                f"{item[0].origin}: with its completion it has {len(ids)} tokens, and the reward "
                f"model {self._config.model} reads {limit}. To score the end of such a text, give "
                "that reward `overlong: cut`."
            )
        if ids.max() >= self._model.spec.vocabulary:
            raise RunFailure(
                f"{item[0].origin}: token {ids.max()} is past the reward model's vocabulary."
            )
        return ids
