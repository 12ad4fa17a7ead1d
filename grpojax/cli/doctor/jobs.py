"""The doctor's small runs: a usual one, or a user's job shrunk to a random model of its kind."""

import json
from dataclasses import dataclass, replace
from math import gcd, lcm
from pathlib import Path
from typing import Any

from grpojax.cli.doctor import random_model
from grpojax.config.loading import load
from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.models.families import read_spec
from grpojax.models.folder import read_config
from grpojax.models.spec import HubConfig, Spec
from grpojax.placement.frozen import FrozenSpec
from grpojax.placement.hardware import Hardware
from grpojax.planning.frozen_files import find_frozen, read_frozen
from grpojax.planning.model_files import read_model, settings_to_train, spec_of
from grpojax.planning.plan import fit_unread, needs_engine
from grpojax.planning.stages import TEACHER
from grpojax.runtime.hosts import Hosts

STEPS = 3
_NEW_TOKENS = 16
_RATE_BY_FEATURES = 2.56
"""Over the hidden size, a learning rate at which sampling older weights shows in the gap."""


@dataclass(frozen=True)
class Job:
    """A config, with the `config.json` of its model and of any teacher."""

    config: Config
    model: HubConfig
    teacher: HubConfig | None = None
    frozen: tuple[FrozenSpec, ...] = ()
    hosts: int = 1

    @staticmethod
    def usual(overrides: dict[str, Any]) -> "Job":
        """Give the job that is tried without a config: a dense Qwen3, with repeatable kernels."""
        tree = {"run": {"deterministic": True}, "model": {"name": "-"}, "data": {"train": "-"}}
        return Job(load(tree, overrides), random_model.config_of(hidden=256))

    @staticmethod
    def read(config: Config) -> "Job":
        """Read the settings of a config's models. No weights are downloaded."""
        config, source, _ = read_model(config)
        others = find_frozen(config, trains=True, weights=False)
        teacher = read_config(others[TEACHER].model) if TEACHER in others else None
        frozen = tuple(read_frozen(config, *item) for item in others.items())
        return Job(config, settings_to_train(config, source), teacher, frozen)

    @property
    def spec(self) -> Spec:
        """The model at its real size."""
        return spec_of(self.config, self.model)

    @property
    def longest(self) -> int:
        """The tokens of the real job's longest sequence."""
        return self.config.data.max_prompt_tokens + self.config.rollout.max_new_tokens

    def planned(self, host: Hardware) -> "Job":
        """Decide `auto` values at the real size, for the fewest such hosts that hold the job."""
        stated, refusals = self.config.cluster.processes, []
        for hosts in [stated] if stated else [1, 2, 4, 8]:
            hardware = replace(host, hosts=Hosts(0, hosts))
            try:
                plan = fit_unread(self.config, self.spec, hardware, self.frozen)
            except Refusal as refusal:
                refusals.append(refusal)
            else:
                return replace(self, config=plan.config, hosts=hosts)
        raise refusals[0]

    def small(self, folder: Path, devices: int) -> Config:
        """Write small models, and give a short run on them.

        It keeps the job's model options, algorithm, engine and layout. Data, rewards, tools and
        callbacks are the doctor's own, and no vision tower is tried.
        """
        config = self.config
        model = self._saved(self.model, folder / "model", seed=0)
        tree = config.model_dump(include={"model", "algorithm", "rollout", "train"})
        tree["run"] = {"dir": str(folder / "run"), "deterministic": config.run.deterministic}
        tree["data"] = {"train": _rows(folder, config), "max_prompt_tokens": 128}
        tree["checkpoint"] = {"every_steps": 1}
        tree["model"] |= {"name": str(folder / "model"), "revision": None}
        tree["model"] |= {"vision": "auto", "freeze_vision": True}
        if config.model.lora:
            tree["model"]["lora"]["init"] = None
        if self.teacher:
            self._saved(self.teacher, folder / "teacher", seed=1)
            tree["algorithm"] |= {"teacher": str(folder / "teacher"), "teacher_revision": None}
        tree["algorithm"] |= {
            "teacher_context": config.algorithm.teacher_context and "answer",
            "advantage": None,
            "filter_metric": "reward",
            "prompts_per_round": None,
            "mask_truncated": False,  # A random model seldom stops.
            "overlong_buffer": "auto" if config.algorithm.overlong_buffer else 0,
        }
        tree["rollout"] |= {
            "prompts_per_step": max(devices, 2, config.train.minibatches),
            "group_size": 4,
            "max_new_tokens": _NEW_TOKENS,
            "slice_tokens": "auto" if config.rollout.is_sliced else None,
            "max_restarts": 0,
        }
        tree["train"] |= {"steps": STEPS, "epochs": None, "warmup_steps": 0, "warmup_ratio": 0}
        tree["train"] |= {
            "learning_rate": _RATE_BY_FEATURES / model.hidden,
            "microbatch_tokens": 256,
        }
        if self.hosts > 1:
            tensor, context = config.train.mesh.tensor, tree["train"]["mesh"]["context"]
            tree["train"]["mesh"] = {"tensor": tensor, "context": gcd(context, devices // tensor)}
        return load(tree)

    def _saved(self, model: HubConfig, folder: Path, seed: int) -> Spec:
        mesh = self.config.train.mesh
        shares = mesh.tensor * (1 if mesh.context == "auto" else mesh.context)
        ways = lcm(self.config.rollout.width, shares)
        small = random_model.small_version(model, ways)
        if any(0 < window < self.longest for window in read_spec(model).windows):
            small["sliding_window"] = _NEW_TOKENS  # It must cut the short sequences off too.
        random_model.save(folder, small, seed=seed)
        return read_spec(small)


def _rows(folder: Path, config: Config) -> Any:
    if needs_engine(config):
        return {"task": "arithmetic", "rows": 64}
    rows = [
        {"prompt": f"What is {n} + {n}?", "completion": 2 * n, "chosen": 2 * n, "rejected": n}
        for n in range(1, 65)
    ]
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(folder / "rows.jsonl")
