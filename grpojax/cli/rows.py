"""The prepare command."""

import json
from argparse import Namespace

from grpojax.config.loading import load, parse_overrides
from grpojax.config.schema import Config
from grpojax.data.holding_out import pick, prompt_key
from grpojax.data.rows import read_rows
from grpojax.errors import Refusal
from grpojax.records.folder import RunFolder
from grpojax.runtime.text import printable


def prepare_command(args: Namespace) -> int:
    """Write training and validation rows that share no prompt."""
    data, out = config_for(args.source, args.overrides).data, RunFolder(args.out)
    rows = [
        (row, prompt_key(row, row.messages[-1]["role"] != "user" and not data.prefill))
        for row in read_rows(data.train, "SOURCE", data)
    ]
    if shown := next((row for row, _ in rows if row.pictures), None):
        raise Refusal(
            f"{shown.origin} has an image, which `prepare` cannot write. Hold rows out with "
            "data.validation=N."
        )
    train, validation = pick(rows, args.train, args.validation, args.seed)
    parts = {"validation": validation, "train": train}
    contents = {
        f"{name}.jsonl": "".join(
            json.dumps(row.columns, sort_keys=True, default=str) + "\n" for row in part
        ).encode()
        for name, part in parts.items()
    }
    for name, content in contents.items():
        if out.content(name) not in (None, content):
            path = out.path / name
            raise Refusal(f"{path} exists with other rows. Remove it, or name another folder.")
    for name, content in contents.items():
        out.write(name, content)
    counts = f"{args.train} training and {args.validation} validation rows"
    print(printable(f"Wrote {counts} to {out.path}."))
    return 0


def config_for(
    source: str, overrides: list[str], reward: object = "gsm8k", **data: object
) -> Config:
    """Make the config of a command that needs no model."""
    tree = {"model": {"name": "none"}, "data": {"train": source, **data}, "rewards": [reward]}
    return load(tree, parse_overrides(overrides))
