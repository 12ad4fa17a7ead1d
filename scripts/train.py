"""Train a model: `python scripts/train.py CONFIG [key=value ...]`, the same as `grpojax train`."""

import sys

from grpojax.cli.main import run

if __name__ == "__main__":
    run(["train", *sys.argv[1:]])
