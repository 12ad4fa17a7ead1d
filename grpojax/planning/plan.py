"""Everything that can be known, and refused, before weights load or a GPU is taken."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from grpojax.algorithms.own_advantage import OwnAdvantage
from grpojax.chat.parser import Parser
from grpojax.chat.renderer import Renderer
from grpojax.chat.reward_text import RewardText
from grpojax.chat.tokenizer import Tokenizer
from grpojax.config.callbacks import Callbacks
from grpojax.config.schema import Config, check_preset
from grpojax.data.dataset import Dataset, Rows
from grpojax.data.prompts import Prompts
from grpojax.data.teacher_context import TeacherContext
from grpojax.environments.catalog import Catalog
from grpojax.environments.own_agent import OwnAgent
from grpojax.errors import Refusal
from grpojax.models import folder as model_folder
from grpojax.models.spec import Spec
from grpojax.placement import vllm_options
from grpojax.placement.frozen import FrozenSpec, about
from grpojax.placement.gpus import Gpu
from grpojax.placement.hardware import Hardware, fit
from grpojax.placement.memory import MemoryPlan
from grpojax.planning import commits, frozen_files, stages
from grpojax.planning.episodes import longest_prompt, parser_for
from grpojax.planning.given_answers import with_answers
from grpojax.planning.images import vision_for
from grpojax.planning.lineage import EpochsFrom, Lineage, StartEntry
from grpojax.planning.model_files import ModelFiles, read_model
from grpojax.planning.python_objects import PythonObjects
from grpojax.records.folder import RunFolder
from grpojax.records.loggers import check_installed
from grpojax.rewards.assignment import check_rewards, pass_reward
from grpojax.rewards.conventions import Reward
from grpojax.rewards.earned import AgentReward, EarnedReward
from grpojax.rewards.kinds import reward_of
from grpojax.runtime.hosts import ALONE, Hosts
from grpojax.runtime.masking import refuse_masks
from grpojax.types import Branch, Episode, Row, Transcript, as_messages

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """A run that has passed every check. Its config has no `auto` left that matters.

    It has a `parser` if episodes are played in an environment. `reward_texts` has each reward
    model's tokenizer, by its config key. `handed_on` is what a later start's `Lineage` will read.
    A user's own loop has no rows, and 0 `steps` unless its config names a number.
    """

    memory_plan: MemoryPlan
    hardware: Hardware
    tokenizer: Tokenizer
    stop_ids: frozenset[int]
    data: Dataset
    rewards: list[Reward]
    callbacks: Callbacks
    steps: int
    catalog: Catalog
    agent: OwnAgent | None
    renderer: Renderer
    parser: Parser | None
    reward_texts: Mapping[str, RewardText]
    handed_on: Mapping[str, Any]

    @property
    def config(self) -> Config:
        """The resolved config."""
        return self.memory_plan.config

    @property
    def train(self) -> Prompts:
        """The training prompts."""
        return self.data.train

    @property
    def validation(self) -> Prompts:
        """The held-out prompts."""
        return self.data.validation

    @property
    def last_step(self) -> int:
        """The step after which this start ends."""
        return min(self.steps, self.config.run.stop_after or self.steps)

    def pass_reward(self, row: Row) -> str:
        """Name the reward that decides whether a completion of this row passes, if any does."""
        return pass_reward(self.rewards, self.config.validation.pass_reward, row)


def make_plan(
    config: Config,
    given: PythonObjects = PythonObjects(),
    hosts: Hosts = ALONE,
    imagined: Sequence[Gpu] = (),
    for_training: bool = True,
    evaluated: RunFolder | None = None,
) -> Plan:
    """Check a config against its model, data, rewards, folder and devices.

    A run that is `evaluated` keeps its chat template, and the template's date.
    """
    refuse_masks(config.model_dump())
    if config.algorithm.objective == "reward_model" and not for_training:
        raise Refusal(
            "A reward model writes no text. Its held-out figures are in validation.jsonl, and "
            "`grpojax score FILE --reward RUN` scores rows with it."
        )
    earlier: StartEntry = {}
    own_template = config.data.chat_template
    lineage, template = Lineage(evaluated.manifest()["starts"] if evaluated else []), None
    if for_training:
        folder = RunFolder(config.run.dir)
        folder.check_usable()
        earlier = folder.manifest()["starts"][-1] if folder.has_trained() else {}
        _check_same_loop(config, earlier)
        check_installed(config.run.loggers)
        lineage = Lineage.of_training(config)
        if not earlier:
            check_preset(config)
    elif evaluated and lineage.last["config"]["data"]["chat_template"] == own_template:
        template = lineage.last["chat_template"]
    config, source, spec = read_model(lineage.applied_to(config))
    others = frozen_files.find_frozen(config, for_training, weights=False)
    frozen = [frozen_files.read_frozen(config, *item) for item in others.items()]
    catalog = Catalog(config.environment, lineage.shows_row_tools)
    agent = _agent_of(config, for_training)
    by_prompt = lineage.holds_out_by_prompt(config)
    rows, rewards = read_scored_rows(config, given, catalog, for_training, by_prompt)
    hub_commits = {**lineage.commits, **commits.downloaded(config)}
    config = commits.pinned(config, hub_commits)
    spec, vision = vision_for(config, spec, source.model, rows.has_images)
    frozen = [frozen_files.seeing_as(spec, model, others[model.key]) for model in frozen]
    tokenizer = Tokenizer(
        source.model,
        config.data,
        lineage.day,
        template,
        catalog.schemas,
        vision,
        catalog.described(),
    )
    stop_ids = frozenset(model_folder.stop_ids(source.model) | tokenizer.stop_ids())
    renderer = Renderer(tokenizer, stop_ids)
    samples = needs_engine(config, for_training)
    if samples:
        column = config.algorithm.teacher_context if for_training else None
        context = TeacherContext(tokenizer, column) if column else None
        data = Dataset(rows, tokenizer, config, teacher_context=context)
    else:
        config, data = with_answers(config, rows, source.model, spec, renderer, tokenizer, earlier)
    kept, parser = data.rows, None
    if samples and kept:
        parser = parser_for(catalog, tokenizer, renderer, kept)
        check_rewards(config, rewards, kept, for_training)
    if stages.TEACHER in others:
        frozen_files.check_teachers_tokens(others[stages.TEACHER], tokenizer, stop_ids)
    texts = _reward_texts(config, others, tokenizer, kept)

    if imagined:
        hardware = Hardware(imagined, has_vllm=True, hosts=hosts)
    else:
        hardware = Hardware.here(config, hosts, earlier.get("devices", {}))
    # For sft and beside a teacher, the learner also reads the held-out rows.
    read = (
        [data.train, data.validation] if not samples or stages.TEACHER in others else [data.train]
    )
    read += data.teachers_prompts
    lengths = (longest_prompt(config, prompts) for prompts in read if prompts)
    longest = max(lengths, default=config.data.max_prompt_tokens)
    memory_plan = fit(config, spec, longest, hardware, earlier, for_training, frozen, samples)
    if not imagined:
        hardware.check_installs(memory_plan.placement)
        if memory_plan.placement.engine == "vllm":
            vllm_options.check_names(config)
    _check_vocabulary(data, spec.vocabulary)
    if memory_plan.placement.engine == "vllm":
        for prompts, limit in _sides(memory_plan, data):
            vllm_options.check_length(config, longest_prompt(config, prompts), limit)
    if problem := _past_the_positions(memory_plan, data):
        if not earlier or memory_plan.config.rollout.engine == "vllm":
            raise Refusal(problem)
        log.warning(problem)  # A run that has begun cannot change its lengths.
    for model in memory_plan.frozen.values():
        frozen_files.check_context(model)
    if not imagined:
        frozen_files.check_weights(frozen, others)
    if source.has_weights and not imagined:
        source.check(memory_plan)
    callbacks = Callbacks(config.callbacks, data.weights)
    epochs_from = lineage.epochs_from(data)
    steps = lineage.last["planned_steps"] if evaluated else 0
    steps = steps or planned_steps(config, len(data.train), epochs_from)
    if kept and lineage.fork and steps <= epochs_from.step:
        raise Refusal(
            f"run.resume_from is at step {epochs_from.step}, and this run would end at step "
            f"{steps}. Set a higher train.steps or train.epochs."
        )
    return Plan(
        memory_plan=memory_plan,
        hardware=hardware,
        tokenizer=tokenizer,
        stop_ids=stop_ids,
        data=data,
        rewards=rewards,
        callbacks=callbacks,
        steps=steps,
        catalog=catalog,
        agent=agent,
        renderer=renderer,
        parser=parser,
        reward_texts=texts,
        handed_on={
            "commits": hub_commits,
            "epochs_from": list(epochs_from),
            "held_out_by": "prompt" if by_prompt else "row",
        },
    )


def _check_same_loop(config: Config, earlier: StartEntry) -> None:
    if earlier and earlier["config"]["run"].get("own_loop", False) != config.run.own_loop:
        whose = "`grpojax train`" if config.run.own_loop else "a script with grpojax.Trainer"
        raise Refusal(
            f"{config.run.dir} holds a run of {whose}, and only that can resume it. To go on from "
            f"its weights, choose another run.dir and add run.resume_from={config.run.dir}."
        )


def needs_engine(config: Config, for_training: bool = True) -> bool:
    """Tell whether anything is sampled. `eval` samples after supervised training too."""
    return not (for_training and config.algorithm.is_supervised)


def _agent_of(config: Config, for_training: bool = True) -> OwnAgent | None:
    """Load the user's agent, if there is one."""
    must_score = (config.algorithm.uses_rewards or not for_training) and not config.rewards
    return OwnAgent(config.environment, must_score) if config.environment.agent else None


def fit_unread(
    config: Config, spec: Spec, hardware: Hardware, frozen: Sequence[FrozenSpec]
) -> MemoryPlan:
    """Place a new run without reading its rows, for the longest prompt that it allows."""
    longest = config.data.max_prompt_tokens
    return fit(config, spec, longest, hardware, {}, frozen=frozen, samples=needs_engine(config))


def read_scored_rows(
    config: Config,
    given: PythonObjects,
    catalog: Catalog,
    for_training: bool = True,
    by_prompt: bool = True,
) -> tuple[Rows, list[Reward]]:
    """Load the user's functions, and read the rows. That needs nothing of the model."""
    if config.run.own_loop and for_training:
        return Rows(), []
    rewards = [reward_of(config, n, given.rewards.get(n)) for n in range(len(config.rewards))]
    rewards += [EarnedReward(name, applies) for name, applies in catalog.rewards().items()]
    if _agent_of(config):
        rewards.append(AgentReward())
    if config.algorithm.advantage:
        OwnAdvantage(config)
    rows = Rows.read(
        config, given.train, given.validation, given.validation_rows, for_training, by_prompt
    )
    return rows, rewards


def planned_steps(config: Config, rows: int, since: EpochsFrom) -> int:
    """Give the run's last step."""
    if config.run.own_loop:
        return config.train.steps or 0
    epochs, prompts = config.train.epochs or 1, config.rollout.prompts_per_step
    draws_left = Fraction(str(epochs)) * rows - since.draws
    if steps := config.train.steps or since.step + math.floor(draws_left / prompts):
        return steps
    raise Refusal(
        f"{epochs:g} epochs of {rows} rows do not fill one step of {prompts} prompts. Set "
        "train.steps, or lower rollout.prompts_per_step."
    )


def _reward_texts(
    config: Config, files: Mapping[str, ModelFiles], policy: Tokenizer, rows: Sequence[Row]
) -> dict[str, RewardText]:
    """Open each reward model's tokenizer, and try its template on each order of roles."""
    texts, answer = {}, Episode((Branch.given(),), text="?")
    if config.environment.is_set:
        answer = replace(answer, transcript=Transcript(as_messages("?", "assistant")))
    for number, reward in enumerate(config.rewards):
        if (key := stages.reward_key(number)) not in files:
            continue
        own = (row for row in rows if not reward.sources or row.source in reward.sources)
        kinds = {(type(r.prompt), not r.pictures, *(m["role"] for m in r.messages)): r for r in own}
        with about(key):
            template = policy.template
            texts[key] = RewardText(files[key].model, config.data, template.day, template)
            for row in kinds.values():
                texts[key].ids(row, answer)
    return texts


def _check_vocabulary(data: Dataset, vocabulary: int) -> None:
    for prompts in (data.train, data.validation, *data.teachers_prompts):
        for prompt in map(prompts.__getitem__, np.flatnonzero(prompts.largest_ids() >= vocabulary)):
            raise Refusal(
                f"{prompt.row.origin}: token {prompt.ids.max()} is past the model's vocabulary."
            )


def _sides(memory_plan: MemoryPlan, data: Dataset) -> list[tuple[Prompts, int]]:
    """Give the sets of prompts that will be used, each with the most tokens that follow one."""
    config, sides = memory_plan.config, []
    if memory_plan.trains and data.train:
        sides.append((data.train, config.rollout.max_new_tokens))
    if data.validation:
        limit = config.validation.max_new_tokens or config.rollout.max_new_tokens
        sides.append((data.validation, limit))
    return sides


def _past_the_positions(memory_plan: MemoryPlan, data: Dataset) -> str | None:
    """Name a row that, with all that may follow it, is longer than the model can read."""
    config, positions = memory_plan.config, memory_plan.architecture.spec.max_positions
    past = f"pass the model's {positions} positions"
    taught = [(prompts, config.rollout.max_new_tokens) for prompts in data.teachers_prompts]
    for prompts, limit in _sides(memory_plan, data) + taught:
        if data.demonstrations:
            if len(over := np.flatnonzero((lengths := prompts.whole_lengths()) > positions)):
                return (
                    f"{prompts.rows[over[0]].origin}: its {lengths[over[0]]} tokens {past}. To "
                    "drop such rows, lower data.max_prompt_tokens or rollout.max_new_tokens, with "
                    "data.overlong=drop."
                )
        elif len((longest := prompts[prompts.lengths.argmax()]).ids) + limit > positions:
            return (
                f"{longest.row.origin}: its {len(longest.ids)} tokens and {limit} new ones {past}. "
                "Lower max_new_tokens."
            )
    return None
