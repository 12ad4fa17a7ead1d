"""Rewrite docs/configuration.md from the schema, and the table of TRL's and verl's names."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from grpojax.config.loading import schema_keys, section_of
from grpojax.config.other_names import NAMES

DOCS = Path(__file__).resolve().parents[1] / "docs"
INTRODUCTION = """\
# Configuration

<!-- Made from grpojax/config/ by `make docs`. -->

A config is a YAML file, or the name of a [recipe](examples.md#recipes). Each of these overrides
the one before: the defaults below, the [preset](algorithms.md), the file, and `key=value` on the
command line.

- A relative path in a file counts from that file's folder, and one in an override from the working
  folder.
- A number picks a list's item: `rewards.0.weight=2`. An override of `train.steps` clears
  `train.epochs`, and the other way round; so it is with the two keys for the warm-up.
- `1e-6` is a number and `010` is ten. A repeated key is refused, and so is an unknown one, with the
  nearest known key.
- A step is one batch of `prompts_per_step × group_size` completions, on any number of devices.
  Steps count from 1, and policy version N is the weights after step N."""


def lines() -> Iterator[str]:
    """Yield the page: one table for each section."""
    yield INTRODUCTION
    for key, field in schema_keys():
        section = section_of(field)
        if key.rpartition(".")[0] in ("algorithm.advantage", "algorithm.loss", "callbacks"):
            continue
        if key == "callbacks":
            yield f"\n## {key}\n\n{field.description}"
        elif section and "." not in key:
            yield (
                f"\n## {key}\n\n{section.__doc__}\n\n| Key | Default | Meaning |\n| --- | --- | "
                "--- |"
            )
        elif not section or field.default is None:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            meaning = field.description or (section and section.__doc__)
            meaning = " ".join(str(meaning).split())
            if get_origin(field.annotation) is Literal:
                meaning = f"{meaning} One of `{'`, `'.join(get_args(field.annotation))}`."
            yield f"| `{key}` | {default.replace(chr(34), '')} | {meaning} |"


def names_table() -> Iterator[str]:
    """Yield the table of what TRL and verl call our keys."""
    yield "| grpojax | TRL | verl | Note |\n| --- | --- | --- | --- |"
    for *keys, note in NAMES:
        cells = (", ".join(f"`{name}`" for name in names.split()) for names in keys)
        yield f"| {' | '.join(cells)} | {note} |"


def pages() -> dict[Path, str]:
    """Give each page as it should be."""
    moving = DOCS / "coming_from_trl_or_verl.md"
    table = "\n".join(names_table()) + "\n"
    old_table = r"(?m)^\| grpojax \| TRL \| verl .*\n(?:\|.*\n)+"
    return {
        DOCS / "configuration.md": "\n".join(lines()) + "\n",
        moving: re.sub(old_table, table, moving.read_text(encoding="utf-8")),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
