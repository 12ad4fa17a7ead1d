"""Everything that can be known, and refused, before weights load or a GPU is taken."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from fractions import Fraction
from pathlib import Path
from typing import Any

from grpojax.algorithms.own_advantage import OwnAdvantage
from grpojax.config.schema import Config
from grpojax.environments.catalog import Catalog
from grpojax.environments.demonstrations import Demonstrations
from grpojax.environments.dialogue import Dialogue
from grpojax.environments.parser import Parser
from grpojax.environments.prompts import Prompts
from grpojax.environments.reward_text import RewardText
from grpojax.environments.tokenizer import Tokenizer
from grpojax.errors import Refusal
from grpojax.hosts import ALONE, Hosts
from grpojax.models import folder as model_folder
from grpojax.planning import frozen_files, process, stages
from grpojax.planning.dataset import Dataset, Rows
from grpojax.planning.episodes import longest_prompt, parser_for
from grpojax.planning.frozen import about
from grpojax.planning.gpus import Gpu
from grpojax.planning.hardware import Hardware, fit
from grpojax.planning.memory import MemoryPlan
from grpojax.planning.model_files import ModelFiles, read_model
from grpojax.planning.python_objects import PythonObjects
from grpojax.records.folder import RunFolder
from grpojax.records.loggers import check_installed
from grpojax.rewards.assignment import check_rewards, pass_reward
from grpojax.rewards.conventions import Reward
from grpojax.rewards.earned import EarnedReward
from grpojax.rewards.kinds import reward_of
from grpojax.samples import Completion, Row, Transcript, as_messages
from grpojax.steering import Callbacks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """A run that has passed every check. Its config has no `auto` left that matters.

    It has a `parser` if episodes are played in an environment. `reward_texts` has each reward
    model's tokenizer, by its config key.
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
    dialogue: Dialogue
    parser: Parser | None
    reward_texts: Mapping[str, RewardText]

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

    def texts(self, completions: Sequence[Completion]) -> list[str]:
        """Decode completions, without the token that ended each."""
        return self.tokenizer.decode(
            [
                c.ids[:-1] if c.finish_reason == "stop" and c.ids[-1] in self.stop_ids else c.ids
                for c in completions
            ]
        )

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
    earlier: dict[str, Any] = {}
    begun, template = evaluated, None
    if for_training:
        folder = RunFolder(Path(config.run.dir))
        folder.check_usable()
        earlier = folder.manifest()["starts"][-1] if folder.has_trained() else {}
        check_installed(config.run.loggers)
        if earlier or config.run.resume_from:
            begun = folder if earlier else RunFolder.around(config.run.resume_from or "")
    elif evaluated:
        start = evaluated.manifest()["starts"][-1]
        if start["config"]["data"].get("chat_template") == config.data.chat_template:
            template = start.get("chat_template")
    config, source, spec = read_model(config)
    others = frozen_files.find_frozen(config, for_training, weights=False)
    frozen = [frozen_files.read_frozen(config, *item) for item in others.items()]
    # A run that began before rows' `tools` were shown keeps its prompts.
    catalog = Catalog(
        config.environment, not begun or begun.manifest()["starts"][-1].get("row_tools", False)
    )
    rows, rewards = read_scored_rows(config, given, catalog, for_training)
    day = first_day(begun) if begun else date.today()
    tokenizer = Tokenizer(source.model, config.data, day, template, catalog.schemas)
    stop_ids = frozenset(model_folder.stop_ids(source.model) | tokenizer.stop_ids())
    dialogue = Dialogue(tokenizer, stop_ids)
    samples = not (for_training and config.algorithm.is_supervised)  # `eval` samples after sft too.
    shown = None if samples else Demonstrations(tokenizer, dialogue, config, spec.vocabulary)
    data = Dataset(rows, tokenizer, config, shown)
    kept, parser = [*data.train.rows, *data.validation.rows], None
    if samples:
        parser = parser_for(catalog, tokenizer, dialogue, kept)
        check_rewards(config, rewards, kept, for_training)
    if stages.TEACHER in others:
        frozen_files.check_teachers_tokens(others[stages.TEACHER], tokenizer, stop_ids)
    texts = _reward_texts(config, others, tokenizer, kept)

    if imagined:
        hardware = Hardware(imagined, has_vllm=True, hosts=hosts)
    else:
        hardware = Hardware.here(config, hosts, earlier.get("devices", {}))
    # For sft and beside a teacher, the learner also reads the held-out rows.
    read = [data.train, *[data.validation] * (not samples or stages.TEACHER in others)]
    longest = max(longest_prompt(config, prompts) for prompts in read if prompts)
    memory_plan = fit(config, spec, longest, hardware, earlier, for_training, frozen)
    if not imagined:
        hardware.check_installs(memory_plan.placement)
    _check_fit(memory_plan, data.train, data.validation)
    for model in memory_plan.frozen.values():
        frozen_files.check_context(model)
    if not imagined:
        frozen_files.check_weights(frozen, others)
    if source.has_weights and not imagined:
        source.check(memory_plan)
    callbacks = Callbacks(config.callbacks, data.weights)
    steps = planned_steps(config, len(data.train))
    rest = catalog, dialogue, parser, texts
    return Plan(memory_plan, hardware, tokenizer, stop_ids, data, rewards, callbacks, steps, *rest)


def read_scored_rows(
    config: Config, given: PythonObjects, catalog: Catalog, for_training: bool = True
) -> tuple[Rows, list[Reward]]:
    """Load the user's functions, and read the rows. That needs nothing of the model."""
    rewards = [reward_of(config, n, given.rewards.get(n)) for n in range(len(config.rewards))]
    rewards += [EarnedReward(name, applies) for name, applies in catalog.rewards().items()]
    if config.algorithm.advantage:
        OwnAdvantage(config)
    return Rows.read(config, given, for_training), rewards


def first_day(folder: RunFolder) -> date:
    """Give the date on which a run's chat template stands."""
    starts = folder.manifest()["starts"]
    if day := starts[-1].get("template_date"):
        return date.fromisoformat(day)
    return datetime.fromisoformat(starts[0]["at"]).astimezone().date()  # Format 1 has no other.


def planned_steps(config: Config, rows: int) -> int:
    """Give the run's length."""
    epochs, prompts = config.train.epochs or 1, config.rollout.prompts_per_step
    if steps := config.train.steps or math.floor(Fraction(str(epochs)) * rows / prompts):
        return steps
    raise Refusal(
        f"{epochs:g} epochs of {rows} rows do not fill one step of {prompts} prompts. Set "
        "train.steps, or lower rollout.prompts_per_step."
    )


def _reward_texts(
    config: Config, files: Mapping[str, ModelFiles], policy: Tokenizer, rows: Sequence[Row]
) -> dict[str, RewardText]:
    """Open each reward model's tokenizer, and try its template on each order of roles."""
    texts, answer = {}, replace(Completion.unsampled([], 0, 0), text="?")
    if config.environment.is_set:
        answer = replace(answer, transcript=Transcript(as_messages("?", "assistant")))
    for number, reward in enumerate(config.rewards):
        if (key := frozen_files.reward_key(number)) not in files:
            continue
        own = (row for row in rows if not reward.sources or row.source in reward.sources)
        kinds = {(type(r.prompt), *(m["role"] for m in r.messages)): r for r in own}
        with about(key):
            template = policy.template
            texts[key] = RewardText(files[key].model, config.data, template.day, template)
            for row in kinds.values():
                texts[key].ids(row, answer)
    return texts


def _check_fit(memory_plan: MemoryPlan, train: Prompts, validation: Prompts) -> None:
    """Check the prompts against the model's vocabulary and context."""
    spec, config = memory_plan.architecture.spec, memory_plan.config
    new_tokens = config.rollout.max_new_tokens
    for prompts, limit in (
        (train, new_tokens),
        (validation, config.validation.max_new_tokens or new_tokens),
    ):
        if prompts.largest_id() >= spec.vocabulary:
            prompt = next(prompt for prompt in prompts if prompt.ids.max() >= spec.vocabulary)
            raise Refusal(
                f"{prompt.row.origin}: token {prompt.ids.max()} is past the model's vocabulary."
            )
        longest = prompts[prompts.lengths.argmax()] if prompts else None
        if longest and len(longest.ids) + limit > spec.max_positions:
            problem = (
                f"{longest.row.origin}: its {len(longest.ids)} tokens and {limit} new ones pass "
                f"the model's {spec.max_positions} positions. Lower max_new_tokens."
            )
            if config.rollout.engine == "vllm":
                raise Refusal(problem)
            log.warning(problem)


def find_hosts(config: Config) -> Hosts:
    """Find this process's place. On CPUs it joins at once, before it counts its devices."""
    hosts = process.find_hosts(config)
    if hosts.count > 1 and not process.usable_gpus():
        process.join(config, hosts, 0)
    return hosts
