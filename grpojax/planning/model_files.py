"""Where the initial model's files are, and what their settings say."""

import logging
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from grpojax.config.loading import load
from grpojax.config.schema import Config
from grpojax.config.sections import Projection
from grpojax.errors import Refusal
from grpojax.models import export, fidelity
from grpojax.models import folder as model_folder
from grpojax.models.blocks.block import Linear
from grpojax.models.families import read_spec, with_tower
from grpojax.models.folder import Weights
from grpojax.models.loading import check_weights, join_pieces
from grpojax.models.spec import HubConfig, Spec
from grpojax.models.tensors import Architecture, lora_target
from grpojax.placement.memory import MemoryPlan
from grpojax.planning import stages
from grpojax.records.folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles:
    """The folders of a model and of any initial adapter. `frozen` has others', by their keys."""

    model: Path
    adapter: Path | None
    scratch: "tempfile.TemporaryDirectory[str] | None" = None
    """Keeps `model` in being, while that stands in for an earlier stage."""
    has_weights: bool = True
    """Whether the weights are there, with no download and no export."""
    frozen: Mapping[str, "ModelFiles"] = field(default_factory=dict)

    @staticmethod
    def find(config: Config, weights: bool, exports: bool = True) -> "ModelFiles":
        """Locate the initial model. See `named`."""
        model, init = config.model, config.model.lora and config.model.lora.init
        revision = model.lora.revision if model.lora else None
        adapter = model_folder.find(init, revision, "model.lora.init", True) if init else None
        found = ModelFiles.named(
            config, stages.POLICY, model.name, model.revision, weights, exports
        )
        return replace(found, adapter=adapter)

    @staticmethod
    def named(
        config: Config, key: str, name: str, revision: str | None, weights: bool, exports: bool
    ) -> "ModelFiles":
        """Locate a model. The hub's `weights` come if asked for, and a run's if it `exports`."""
        if weights and exports:
            stages.keep_model(config, key)
        if stage := stages.earlier_stage(config, key):
            scratch = _settings_of(stage[0])
            return ModelFiles(Path(scratch.name), None, scratch, has_weights=False)
        name = str(stages.kept_model(config, key) or name)
        found = model_folder.find(name, revision, key, weights)
        return ModelFiles(found, None, has_weights=weights or Path(name).is_dir())

    def weight_files(self) -> list[Path]:
        """List the model's files and the adapter's."""
        adapter = [self.adapter / "adapter_model.safetensors"] if self.adapter else []
        return model_folder.weight_files(self.model) + adapter

    def hashed_files(self) -> list[Path]:
        """List the files by which a run knows its model."""
        return [self.model / "config.json", *self.weight_files()]

    def weights(self, architecture: Architecture) -> Weights:
        """Open the files, and check their tensors' names and shapes."""
        weights = Weights(self.weight_files())
        join_pieces(architecture, weights)
        if architecture.spec.tied:
            weights.stand_in("model.embed_tokens.weight", "lm_head.weight")
        check_weights(architecture, weights, self.adapter is not None)
        return weights

    def misreadings(self, architecture: Architecture) -> Iterator[str]:
        """List the ways in which these files mean another model than the one that would load."""
        weights = self.weights(architecture)
        return fidelity.misreadings(architecture, weights, self.model, self.adapter)

    def check(self, memory_plan: MemoryPlan) -> None:
        """Refuse files that mean another model. A run that has begun on them goes on, warned."""
        for fault in self.misreadings(memory_plan.architecture):
            if not has_begun(memory_plan.config, memory_plan.trains):
                raise Refusal(fault)
            log.warning("The run began on these files, and is read as it was then. %s", fault)


def has_begun(config: Config, trains: bool) -> bool:
    """Tell whether the config's model is that of a stored run, which a refusal would strand.

    Training compares the model's files with the run's by their hashes. An evaluation of step 0 may
    name any model.
    """
    folder = RunFolder(config.run.dir)
    if trains:
        return bool(config.run.resume_from) or folder.has_trained()
    starts = folder.manifest()["starts"] if folder.has_trained() else []
    return any(start["config"]["model"]["name"] == config.model.name for start in starts)


def settings_to_train(config: Config, source: ModelFiles) -> dict[str, Any]:
    """Read the initial model's `config.json`. A reward model may start from a classifier."""
    settings = model_folder.read_config(source.model)
    if config.algorithm.objective == "reward_model":
        return {**settings, "architectures": []}
    return settings


def spec_of(config: Config, settings: HubConfig) -> Spec:
    """Read the initial model's shape, with its tower if the config alone calls for that."""
    spec = read_spec(settings, config.model.loops)
    vision, trained = config.model.vision, not config.model.freeze_vision
    # Qwen3.5 is mostly trained on text. It gets its tower later, if the rows have images.
    is_for_images = spec.family in ("idefics3", "qwen3_vl")
    if trained or (is_for_images if vision == "auto" else vision):
        spec = with_tower(spec, settings, trained)
    if is_for_images and config.algorithm.objective == "reward_model":
        raise Refusal(f"reward_model: transformers has no classifier for {spec.family} to export.")
    return spec


def read_model(config: Config) -> tuple[Config, ModelFiles, Spec]:
    """Read the model's settings, and let an initial adapter set the adapters' shape."""
    source = ModelFiles.find(config, weights=False)
    settings = settings_to_train(config, source)
    spec = spec_of(config, settings)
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
    config = _with_its_targets(config, spec)
    if config.algorithm.router_aux_coef and not spec.experts:
        raise Refusal("algorithm.router_aux_coef balances experts, and this model has none.")
    if config.algorithm.objective == "rltt" and not spec.looped:
        raise Refusal(
            "algorithm.objective: rltt shares credit among loops, so it needs a looped model "
            "(Ouro)."
        )
    return config, source, spec


def _with_its_targets(config: Config, spec: Spec) -> Config:
    """Keep the adapters' targets that this family has. One that was chosen by name must exist."""
    if not (lora := config.model.lora):
        return config
    if spec.experts and config.model.quantize:
        raise Refusal(
            f"model.quantize: the experts of {spec.family} cannot be held in 4 bits. Unset it."
        )
    present = {lora_target(name) for name, part in spec.parts().items() if isinstance(part, Linear)}
    if spec.experts:
        present.add("experts")
    targets, every = lora.targets, get_args(Projection)
    if "targets" not in lora.model_fields_set or set(targets) >= set(every):
        targets = [*(n for n in every if n in present), *(n for n in targets if n not in every)]
    if absent := [name for name in targets if name not in present]:
        hint = " For adapters on its experts, name `experts`." if spec.experts else ""
        raise Refusal(f"model.lora.targets: {spec.family} has no {absent[0]} to adapt.{hint}")
    return config.changed("model", lora=lora.model_copy(update={"targets": targets}))


def _settings_of(earlier: RunFolder) -> "tempfile.TemporaryDirectory[str]":
    """Write what an export of a run would have beside its weights."""
    start, scratch = earlier.manifest()["starts"][-1], tempfile.TemporaryDirectory()
    config, source, spec = read_model(load(start["config"], {"run.dir": earlier.path}))
    export.write_settings(Architecture(spec), source.model, out := Path(scratch.name), "float32")
    export.write_stop_ids(out, start["stop_ids"])
    export.write_chat_template(out, start["chat_template"])
    if config.algorithm.objective == "reward_model":
        export.write_classifier(out, start["padding"])
    return scratch
