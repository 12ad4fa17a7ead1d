"""Everything that can be known, and refused, before weights load or a GPU is taken."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from fractions import Fraction
from pathlib import Path
from typing import Any

from grpojax.algorithms.own_advantage import OwnAdvantage
from grpojax.config.schema import Config
from grpojax.data.rows import hold_out, read_rows
from grpojax.data.stream import prompt_at
from grpojax.environments.prompts import Prompts
from grpojax.environments.tokenizer import Tokenizer
from grpojax.errors import Refusal
from grpojax.hosts import ALONE, Hosts
from grpojax.models import fidelity
from grpojax.models import folder as model_folder
from grpojax.models.families import read_spec
from grpojax.models.folder import Weights
from grpojax.models.loading import check_weights
from grpojax.models.spec import Spec
from grpojax.models.tensors import Architecture
from grpojax.planning import process
from grpojax.planning.gpus import Gpu
from grpojax.planning.hardware import Hardware, fit
from grpojax.planning.memory import MemoryPlan
from grpojax.records.folder import RunFolder
from grpojax.records.loggers import check_installed
from grpojax.rewards.conventions import Reward
from grpojax.samples import Prompt

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PythonObjects:
    """What Python passes as objects.

    `rewards` maps a place in `config.rewards` to its function. `others` maps what the config says
    in place of any other function to that.
    """

    rewards: Mapping[int, Callable[..., Any]] = field(default_factory=dict)
    others: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    train: Any = None
    validation: Any = None


@dataclass(frozen=True)
class ModelFiles:
    """The folders of the initial model and of any initial adapter."""

    model: Path
    adapter: Path | None

    @staticmethod
    def find(config: Config, weights: bool) -> "ModelFiles":
        """Locate the folders. From the hub, the weights come only if asked for."""
        model, init = config.model, config.model.lora and config.model.lora.init
        adapter = model_folder.find(init, None, "model.lora.init", True) if init else None
        return ModelFiles(
            model_folder.find(model.name, model.revision, "model.name", weights), adapter
        )

    def weight_files(self) -> list[Path]:
        """List the model's files and the adapter's."""
        adapter = [self.adapter / "adapter_model.safetensors"] if self.adapter else []
        return model_folder.weight_files(self.model) + adapter

    def weights(self, architecture: Architecture) -> Weights:
        """Open the files, and check their tensors' names and shapes."""
        weights = Weights(self.weight_files())
        if architecture.spec.tied:
            weights.stand_in("model.embed_tokens.weight", "lm_head.weight")
        check_weights(architecture, weights, self.adapter is not None)
        return weights

    def check(self, memory_plan: MemoryPlan) -> None:
        """Refuse files that mean another model. A run that has begun on them goes on, warned."""
        architecture, run = memory_plan.architecture, memory_plan.config.run
        is_new_run = memory_plan.trains and not (
            run.resume_from or RunFolder(Path(run.dir)).has_trained()
        )
        found = architecture, self.weights(architecture), self.model, self.adapter
        faults = list(fidelity.misreadings(*found))
        if faults and is_new_run:
            raise Refusal(faults[0])
        for message in (*faults, *fidelity.cautions(*found)):
            log.warning("%s", message)


@dataclass(frozen=True)
class Plan:
    """A run that has passed every check. Its config has no `auto` left that matters."""

    memory_plan: MemoryPlan
    hardware: Hardware
    tokenizer: Tokenizer
    stop_ids: frozenset[int]
    train: Prompts
    validation: Prompts
    rewards: list[Reward]
    steps: int

    @property
    def config(self) -> Config:
        """The resolved config."""
        return self.memory_plan.config

    @property
    def last_step(self) -> int:
        """The step after which this start ends."""
        return min(self.steps, self.config.run.stop_after or self.steps)

    def drawn_prompt(self, draw: int) -> Prompt:
        """Give the training prompt of a draw."""
        return prompt_at(self.train, draw, self.config.run.seed, self.config.data.shuffle)


def read_model(config: Config) -> tuple[Config, ModelFiles, Spec]:
    """Read the model's settings, and let an initial adapter set the adapters' shape."""
    source = ModelFiles.find(config, weights=False)
    settings = model_folder.read_config(source.model)
    spec = read_spec(settings, config.model.loops)
    if model_folder.is_nf4(settings):
        if not config.model.lora:
            raise Refusal(
                "This model is stored in 4 bits, so only adapters can learn. Set model.lora."
            )
        config = config.changed("model", quantize="nf4")
    if source.adapter and config.model.lora:
        found = model_folder.read_adapter(source.adapter, spec)
        shape = {"rank": found.rank, "alpha": float(found.alpha), "targets": list(found.targets)}
        config = config.changed("model", lora=config.model.lora.model_copy(update=shape))
    if config.algorithm.objective == "rltt" and not spec.looped:
        raise Refusal(
            "algorithm.objective: rltt shares credit among loops, so it needs a looped model "
            "(Ouro)."
        )
    return config, source, spec


def make_plan(
    config: Config,
    given: PythonObjects = PythonObjects(),
    hosts: Hosts = ALONE,
    imagined: Sequence[Gpu] = (),
    for_training: bool = True,
    day: date | None = None,
) -> Plan:
    """Check a config against its model, data, rewards, folder and devices.

    `day` is what the chat template takes for today. By default it is the run's first.
    """
    earlier: dict[str, Any] = {}
    if for_training:
        folder = RunFolder(Path(config.run.dir))
        folder.check_usable()
        earlier = folder.manifest()["starts"][-1] if folder.has_trained() else {}
        check_installed(config.run.loggers)
        if earlier or config.run.resume_from:
            day = first_day(folder if earlier else RunFolder.around(config.run.resume_from or ""))
    rewards = [Reward(reward, given.rewards.get(n)) for n, reward in enumerate(config.rewards)]
    config, source, spec = read_model(config)
    tokenizer, train, validation = _read_prompts(config, given, source, day or date.today())
    for reward in rewards:
        reward.check([*train.rows, *validation.rows])

    if imagined:
        hardware = Hardware(imagined, has_vllm=True)
    else:
        hardware = Hardware.here(config, hosts, earlier.get("devices", {}))
    memory_plan = fit(config, spec, int(train.lengths.max()), hardware, earlier, for_training)
    if not imagined:
        hardware.check_installs(memory_plan.placement)
    _check_fit(memory_plan, train, validation)
    if config.algorithm.advantage:
        OwnAdvantage(config)
    if Path(config.model.name).is_dir() and not imagined:
        source.check(memory_plan)
    stop_ids = frozenset(model_folder.stop_ids(source.model) | tokenizer.stop_ids())
    return Plan(
        memory_plan,
        hardware,
        tokenizer,
        stop_ids,
        train,
        validation,
        rewards,
        _steps(config, len(train)),
    )


def first_day(folder: RunFolder) -> date:
    """Give the date on which a run's chat template stands."""
    starts = folder.manifest()["starts"]
    if day := starts[-1].get("template_date"):
        return date.fromisoformat(day)
    return datetime.fromisoformat(starts[0]["at"]).astimezone().date()  # Format 1 has no other.


def _read_prompts(
    config: Config, given: PythonObjects, source: ModelFiles, day: date
) -> tuple[Tokenizer, Prompts, Prompts]:
    data = config.data
    rows = read_rows(data.train if given.train is None else given.train, "data.train", data)
    held = data.validation if given.validation is None else given.validation
    if isinstance(held, int) and not isinstance(held, bool):
        rows, held = hold_out(rows, held)
    else:
        held = [] if held is None else read_rows(held, "data.validation", data)
    tokenizer = Tokenizer(source.model, data, day)
    train = tokenizer.prompts(rows, "data.train")
    return tokenizer, train, tokenizer.prompts(held, "data.validation")


def _steps(config: Config, rows: int) -> int:
    epochs, prompts = config.train.epochs or 1, config.rollout.prompts_per_step
    if steps := config.train.steps or math.floor(Fraction(str(epochs)) * rows / prompts):
        return steps
    raise Refusal(
        f"{epochs:g} epochs of {rows} rows do not fill one step of {prompts} prompts. Set "
        "train.steps, or lower rollout.prompts_per_step."
    )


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
