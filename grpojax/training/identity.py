"""What a start records about itself: its config, and the hashes of all that it rests on."""

import importlib.metadata
import platform
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import grpojax
from grpojax.chat.reward_text import padding_of
from grpojax.config.functions import source_file
from grpojax.config.own_function import entry_of
from grpojax.data import sources
from grpojax.errors import Refusal
from grpojax.planning import lineage, stages
from grpojax.planning.model_files import ModelFiles
from grpojax.planning.plan import Plan
from grpojax.planning.python_objects import PythonObjects
from grpojax.planning.stages import TEACHER
from grpojax.records import files
from grpojax.runtime import own_code
from grpojax.runtime.buckets import origin
from grpojax.runtime.masking import masked, without_keys
from grpojax.runtime.plain_data import digest

_LIBRARIES = (
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "transformers",
    "tokenizers",
    "numpy",
)


def describe_start(plan: Plan, source: ModelFiles, given: PythonObjects) -> dict[str, Any]:
    """Make this start's entry for the manifest. It holds no key."""
    config = plan.config
    named = [(config.data.train, given.train), (config.data.validation, given.validation)]
    data = [name for name, rows in named if rows is None and not isinstance(name, int | None)]
    own = filter(None, [config.data.transform, config.algorithm.advantage, config.algorithm.loss])
    references = [entry_of(named).function for named in (*own, *config.callbacks)]
    code = [
        *_reward_files(plan),
        *filter(None, map(source_file, references)),
        *_episode_files(plan),
    ]

    scorers = [one for key, one in source.frozen.items() if key != TEACHER]
    paths = {
        "model": source.hashed_files(),
        "tokenizer": tokenizer_files(source),
        "teacher": source.frozen[TEACHER].hashed_files() if TEACHER in source.frozen else [],
        "reward_models": [
            p for one in scorers for p in (*one.hashed_files(), *tokenizer_files(one))
        ],
        "data": [
            part for name in data for part in sources.parts(name, "data") if isinstance(part, Path)
        ],
        "code": code,
        "imports": own_code.local_imports(code),
    }
    hashes: dict[str, Any] = {
        kind: {origin(path): found for path, found in files.hash_files(listed).items()}
        for kind, listed in paths.items()
    }
    objects = *given.rewards.items(), *given.others.items()
    hashes["objects"] = {str(name): own_code.fingerprint(function) for name, function in objects}
    shown, digests = plan.data.demonstrations, plan.train.digests
    hashes["prompts"], hashes["rows"] = digests.prompts, digests.columns
    hashes["tools"] = _tools(plan)
    hashes["demonstrations"] = shown and digests.answers
    versions = {"grpojax": grpojax.__version__, "python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    if config.rollout.engine == "vllm" and (vllm := plan.hardware.vllm):
        versions["vllm"] = vllm.version
    return {
        "at": datetime.now(UTC).isoformat(timespec="seconds"),
        "template_date": plan.tokenizer.template.day.isoformat(),
        "chat_template": masked(plan.tokenizer.own_template),
        "row_tools": plan.catalog.with_row_tools,
        "sources": lineage.source_sizes(plan.data),
        "weights": plan.data.weights,
        "planned_steps": plan.steps,
        "train_rows": len(plan.train),
        "first_delicate_row": shown and digests.first_delicate_row,
        "stop_ids": sorted(plan.stop_ids),
        "padding": padding_of(plan.tokenizer),
        **plan.handed_on,
        "scoring": _scoring(plan, hashes["objects"]),
        "config": without_keys(stages.pinned(config).model_dump(mode="json")),
        "hashes": hashes,
        "versions": versions,
        "devices": plan.hardware.describe(),
    }


def tokenizer_files(source: ModelFiles) -> list[Path]:
    """List the files that say how a model's text becomes tokens."""
    patterns = "tokenizer*.json", "special_tokens_map.json", "*.jinja", "generation_config.json"
    return [path for pattern in patterns for path in sorted(source.model.glob(pattern))]


def scoring_files(plan: Plan) -> dict[Path, str]:
    """Hash the user's files that a score rests on."""
    code = [*_reward_files(plan), *_episode_files(plan)]
    return files.hash_files([*code, *own_code.local_imports(code)])


def _episode_files(plan: Plan) -> list[Path]:
    return plan.agent.files if plan.agent else plan.catalog.files


def _reward_files(plan: Plan) -> list[Path]:
    references = [reward.config.reference for reward in plan.rewards if reward.is_importable]
    return list(filter(None, map(source_file, references)))


def _scoring(plan: Plan, fingerprints: Mapping[str, str]) -> dict[str, str]:
    """Hash what two steps, or two validations, must share for their scores to be compared."""
    config, held_out = plan.config, plan.validation
    names = [*map(str, range(len(config.rewards))), *config.environment.references]
    code = [*scoring_files(plan).values(), *map(fingerprints.get, names)]
    rewards = digest([grpojax.__version__, code])
    rows = digest([digest(masked([row.source, row.columns])) for row in held_out.rows])
    settings = config.validation.model_dump(exclude={"every_steps"}), plan.data.validation_weights
    return {
        "step": rewards,
        "validation": digest([rewards, rows, held_out.digests.prompts, settings]),
    }


def _tools(plan: Plan) -> dict[str, list[str]]:
    """Hash the schemas of each name, of which each environment may have its own."""
    rows = plan.train.rows if plan.config.environment.is_set else ()
    tools = {id(one): (name, one) for r in rows for name, one in plan.catalog.tools(r).items()}
    found = defaultdict(list)
    for name, tool in tools.values():
        found[name].append(digest(tool.schema))
    return dict(found)


def check_hosts_agree(plan: Plan) -> None:
    """Each host reads and renders the rows for itself. Refuse if they came out differently."""
    digests = plan.train.digests
    if not plan.hardware.hosts.agree_on(lambda: (digests.prompts, digests.columns)):
        raise Refusal(
            "The hosts' prompts differ. Give all the same data and tokenizer, and, if the chat "
            "template writes the date, the same clock."
        )
