"""Print docs/configuration.md from the schema. `make docs` stores it."""

import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from grpojax.config.loading import schema_keys, section_of

INTRODUCTION = """\
# Configuration

<!-- Made from grpojax/config/sections.py by `make docs`. -->

A config is a YAML file, or the name of a recipe in `configs/`. Later wins: the defaults below, the
[preset](algorithms.md), the file, then `key=value` on the command line.

- A relative path in a file counts from that file's folder, and one in an override from the working
  folder.
- A number picks a list's item: `rewards.0.weight=2`. An override of `train.steps` clears
  `train.epochs`, and the other way round.
- `1e-6` is a number and `010` is ten. A repeated key is refused, and so is an unknown one, with the
  nearest known key.
- A step is one batch of `prompts_per_step × group_size` completions, on any number of devices.
  Steps count from 1, and policy version N is the weights after step N."""


def lines() -> Iterator[str]:
    """Yield the page: one table for each section."""
    yield INTRODUCTION
    for key, field in schema_keys():
        section = section_of(field)
        if section and "." not in key:
            yield (
                f"\n## {key}\n\n{section.__doc__}\n\n| Key | Default | Meaning |\n| --- | --- | "
                "--- |"
            )
        elif not section or field.default is None:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            meaning = section.__doc__ if section else field.description
            if get_origin(field.annotation) is Literal:
                meaning = f"{meaning} One of `{'`, `'.join(get_args(field.annotation))}`."
            yield f"| `{key}` | {default.replace(chr(34), '')} | {meaning} |"


if __name__ == "__main__":
    print("\n".join(lines()))
