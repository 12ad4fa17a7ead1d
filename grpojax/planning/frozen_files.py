"""Finding and checking a teacher and reward models, before any weight loads."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from tempfile import TemporaryDirectory

from grpojax.chat.tokenizer import Tokenizer
from grpojax.config.schema import Config
from grpojax.config.sections import DataConfig
from grpojax.errors import Refusal
from grpojax.models import folder as model_folder
from grpojax.models.families import FAMILIES, read_spec, with_tower
from grpojax.models.spec import HubConfig, Spec
from grpojax.placement.frozen import FrozenPlan, FrozenSpec, about
from grpojax.planning.model_files import ModelFiles, has_begun
from grpojax.planning.stages import TEACHER, kept_model, reward_key

log = logging.getLogger(__name__)


def find_frozen(
    config: Config, trains: bool, weights: bool, exports: bool = True
) -> dict[str, ModelFiles]:
    """Locate those that are needed: no teacher to evaluate, and no reward model for sft."""
    algorithm, named = config.algorithm, {}
    if trains and algorithm.teacher and algorithm.teacher != "self":
        named[TEACHER] = algorithm.teacher, algorithm.teacher_revision
    if not (trains and algorithm.is_supervised):
        entries = enumerate(config.rewards)
        named |= {reward_key(n): (one.model, one.revision) for n, one in entries if one.model}

    def located(key: str, name: str, revision: str | None) -> ModelFiles:
        if trains or kept_model(config, key):
            return ModelFiles.named(config, key, name, revision, weights, exports)
        scratch = TemporaryDirectory()  # Only training keeps a copy of a run that it names.
        elsewhere = config.changed("run", dir=scratch.name)
        found = ModelFiles.named(elsewhere, key, name, revision, weights, exports)
        return replace(found, scratch=found.scratch or scratch)

    return {key: located(key, *where) for key, where in named.items()}


def find_all(config: Config, trains: bool = True, exports: bool = True) -> ModelFiles:
    """Locate the initial model and the frozen ones, with their weights."""
    policy = ModelFiles.find(config, True, exports)
    return replace(policy, frozen=find_frozen(config, trains, True, exports))


def read_frozen(config: Config, key: str, files: ModelFiles) -> FrozenSpec:
    """Read a frozen model's `config.json`, or refuse it."""
    with about(key):
        settings, is_reward = model_folder.read_config(files.model), key != TEACHER
        if is_reward:
            _check_classifier(settings)
        spec = read_spec({**settings, "architectures": []} if is_reward else settings)
        is_asked = not is_reward and config.algorithm.teacher_quantize
        if (quantized := bool(model_folder.is_nf4(settings) or is_asked)) and spec.experts:
            raise Refusal("Its experts cannot be held in 4 bits.")
    return FrozenSpec(key, spec, quantized, is_reward)


def seeing_as(policy: Spec, model: FrozenSpec, files: ModelFiles) -> FrozenSpec:
    """Give a teacher its tower, if the policy has one. It gets the policy's patches."""
    if model.is_reward or not (ours := policy.tower):
        return model
    with about(model.key):
        spec = with_tower(model.spec, model_folder.read_config(files.model))
        theirs = spec.tower
        if not theirs or (theirs.kernel, theirs.merge) != (ours.kernel, ours.merge):
            raise Refusal("Its vision tower cuts images into other patches than the policy's.")
    return replace(model, spec=spec)


def check_weights(models: Sequence[FrozenSpec], files: Mapping[str, ModelFiles]) -> None:
    """Refuse files that are at hand, if they mean another model than the one that would load."""
    for model in (model for model in models if files[model.key].has_weights):
        with about(model.key):
            if fault := next(files[model.key].misreadings(model.architecture()), None):
                raise Refusal(fault)


def check_teachers_tokens(files: ModelFiles, policy: Tokenizer, stop_ids: frozenset[int]) -> None:
    """The teacher reads the policy's ids, so each must stand for the same token in both."""
    with about(TEACHER):
        teacher = Tokenizer(files.model, DataConfig(train=None), date.today())
        ours, theirs = ({n: x for x, n in t.inner.get_vocab().items()} for t in (policy, teacher))
        if differing := sorted(n for n in ours.keys() | theirs if ours.get(n) != theirs.get(n)):
            first = differing[0]
            meanings = (repr(one[first]) if first in one else "unused" for one in (ours, theirs))
            raise Refusal(
                "Its tokens differ from the policy's at {} ids. The first is {}, which is {} to "
                "the policy and {} to the teacher. Choose one with the policy's tokenizer.".format(
                    len(differing), first, *meanings
                )
            )
        ends = model_folder.stop_ids(files.model) | teacher.stop_ids()
        strange = ", ".join(repr(theirs.get(token, token)) for token in sorted(ends - stop_ids))
        remedy = "To end there too, add it to eos_token_id in the policy's generation_config.json."
        if ends and not ends & stop_ids:
            raise Refusal(f"It ends its turns with {strange}, and the policy does not. {remedy}")
    if strange:
        log.warning("The teacher may end a turn with %s, and the policy not. %s", strange, remedy)


def check_context(plan: FrozenPlan) -> None:
    """Refuse a teacher whose context the longest completions would pass.

    A reward model has a tokenizer of its own, so each text is checked when it is scored.
    """
    model, tokens = plan.model, plan.prompt_tokens + plan.config.rollout.max_new_tokens
    if tokens <= model.spec.max_positions:
        return
    problem = (
        f"{model.key}: the model has {model.spec.max_positions} positions, and a prompt with its "
        f"completion may have {tokens} tokens."
    )
    if not (model.is_reward or has_begun(plan.config, trains=True)):
        raise Refusal(f"{problem} Lower rollout.max_new_tokens or data.max_prompt_tokens.")
    log.warning("%s", problem)


def _check_classifier(settings: HubConfig) -> None:
    remedy = "Any other scorer can be a reward function with `factory: true`."
    if (family := settings.get("model_type")) not in FAMILIES:
        raise Refusal(f"A reward model must be of a supported family, not {family}. {remedy}")
    for name in settings.get("architectures") or []:
        if not name.endswith("ForSequenceClassification"):
            raise Refusal(f"The architecture {name} is not a sequence classifier. {remedy}")
    if (labels := len(settings.get("id2label") or ()) or settings.get("num_labels", 2)) != 1:
        raise Refusal(f"It has {labels} labels, and a reward model has one. {remedy}")
