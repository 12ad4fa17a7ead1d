"""The data of a run whose rows hold the answers, and the limit on those answers' length."""

from pathlib import Path

from grpojax.chat.demonstrations import Demonstrations
from grpojax.chat.pairs import Pairs, ScoredPairs
from grpojax.chat.renderer import Renderer
from grpojax.chat.reward_text import RewardText
from grpojax.chat.tokenizer import Tokenizer
from grpojax.config.schema import Config
from grpojax.data.dataset import Dataset, Rows
from grpojax.models.spec import Spec
from grpojax.planning.lineage import StartEntry


def with_answers(
    config: Config,
    rows: Rows,
    model: Path,
    spec: Spec,
    renderer: Renderer,
    tokenizer: Tokenizer,
    earlier: StartEntry,
) -> tuple[Config, Dataset]:
    """Tokenize the rows, and decide `rollout.max_new_tokens` if the user has not.

    It then rises from its default to the longest answer. A resumed run keeps the value that it
    began with, and so the same rows.
    """
    is_stated = "max_new_tokens" in config.rollout.model_fields_set
    if earlier and not is_stated:
        limit, is_stated = earlier["config"]["rollout"]["max_new_tokens"], True
        config = config.changed("rollout", max_new_tokens=limit)
    parts = tokenizer, renderer, config, spec.vocabulary, None if is_stated else spec.max_positions
    if config.algorithm.objective == "reward_model":
        template = tokenizer.template
        text = RewardText(model, config.data, template.day, template, learns=tokenizer)
        shown: Demonstrations = ScoredPairs(text, *parts)
    else:
        shown = Pairs(*parts) if config.algorithm.has_pairs else Demonstrations(*parts)
    data = Dataset(rows, tokenizer, config, shown)
    longest = (side.longest_answer() for side in (data.train, data.validation))
    limit = max(config.rollout.max_new_tokens, *longest)
    return config.changed("rollout", max_new_tokens=limit), data
