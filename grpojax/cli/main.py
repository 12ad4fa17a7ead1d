"""Arguments and exit statuses. Commands import what they need, so that `--help` is instant."""

import argparse
import faulthandler
import importlib
import io
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from grpojax import __version__
from grpojax.errors import Refusal, RunFailure
from grpojax.runtime.masking import masking_output
from grpojax.runtime.text import printable

_GRACE_SECONDS = 3
_SHARED: dict[str, dict[str, Any]] = {
    "overrides": {
        "nargs": "*",
        "metavar": "key=value",
        "help": "replaces a dotted key of the config",
    },
    "--step": {
        "metavar": "N|best",
        "help": "the checkpoint to use; the latest by default, 0 for the initial model",
    },
    "--json": {"action": "store_true", "help": "print JSON"},
}
"""The arguments that several commands have."""


def parser() -> argparse.ArgumentParser:
    """Describe every command."""
    top = argparse.ArgumentParser(
        prog="grpojax", description="Reinforcement learning for language models, in JAX."
    )
    top.add_argument("--version", action="version", version=f"grpojax {__version__}")
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(usage: str, home: str, summary: str) -> argparse.ArgumentParser:
        """`usage` has the command's name, its operands, and any of the shared arguments."""
        name, *words = usage.split()
        one = commands.add_parser(name, help=summary, description=summary)
        one.set_defaults(handler=(home, name))
        for word in words:
            one.add_argument(word.lower(), **_SHARED.get(word, {"metavar": word}))
        return one

    summary = "Train, or resume. CONFIG is a YAML file or a recipe's name."
    command("train CONFIG overrides", "training", summary)

    summary = "Run all of train's checks and print the plan."
    check = command("check CONFIG overrides --json", "check", summary)
    check.add_argument(
        "--devices",
        metavar="8xH100",
        help="plan for GPUs that are not here, as 8xH100, 8x80GB, or for several hosts 4x8xH100",
    )
    check.add_argument(
        "--compile", action="store_true", help="also compile the run with XLA's GPU compiler"
    )

    summary = "Try this host's GPUs and vLLM on a small random model."
    doctor = command("doctor --json", "doctor.command", summary)
    doctor.add_argument(
        "config", nargs="?", metavar="CONFIG", help="try this job's model family and options"
    )
    doctor.add_argument("overrides", **_SHARED["overrides"])
    doctor.add_argument("--python", metavar="PATH", help="vLLM's interpreter, if not this one")

    summary = "Score a model or a run on the validation rows."
    evaluate = command("eval RUN_OR_CONFIG overrides --step --json", "training", summary)
    evaluate.add_argument(
        "--out", metavar="FILE", help="for the completions; in the run's eval/ by default"
    )
    evaluate.add_argument(
        "--trust-run",
        action="store_true",
        help="also run code in the run folder, and call a judge whose URL is stored there",
    )

    summary = "Serve a run's step through OpenAI's and Anthropic's APIs, on loopback."
    serve = command("serve RUN overrides --step", "training", summary)
    serve.add_argument("--port", type=int, default=0, metavar="P", help="any free one by default")
    serve.add_argument("--trust-run", action="store_true", help="let the run name vLLM's code")

    summary = "Write a Hugging Face folder or a PEFT adapter."
    export = command("export RUN OUT overrides --step", "training", summary)
    export.add_argument("--adapter", action="store_true", help="write only the LoRA adapters")
    export.add_argument(
        "--dtype",
        default="float32",
        choices=["float32", "bfloat16", "float16"],
        help="float32 keeps small updates",
    )

    summary = "Try a reward on a run's samples, or on rows that have a `completion` field."
    score = command("score FILE overrides", "score", summary)
    score.add_argument(
        "--reward",
        required=True,
        metavar="NAME",
        help="a built-in name, file.py:function, or a reward model's hub id or folder",
    )

    summary = "Pick disjoint training and validation rows, the same every time."
    prepare = command("prepare SOURCE OUT overrides", "rows", summary)
    prepare.add_argument("--train", type=int, required=True, metavar="N")
    prepare.add_argument("--validation", type=int, required=True, metavar="M")
    prepare.add_argument("--seed", type=int, default=42, metavar="S")

    command("status RUN", "runs", "Show a run's progress and latest figures.")
    command("explain RUN --json", "runs", "Say what went wrong, and where the time went.")
    report = command("report", "runs", "Write one self-contained HTML page.")
    report.add_argument("runs", nargs="+", metavar="RUN")
    report.add_argument(
        "--out", metavar="FILE", help="report.html in the first run's folder by default"
    )
    verify = command("verify RUN", "runs", "Recompute a run's audit chain.")
    verify.add_argument(
        "--skip-inputs",
        action="store_true",
        help="leave out the model, data and code, which lie outside the folder",
    )

    summary = "Tell whether two runs are identical, or compare their held-out scores."
    compare = command("compare RUN_A RUN_B", "runs", summary)
    compare.add_argument(
        "--scores", action="store_true", help="pair the rows of last validations or eval's files"
    )
    compare.add_argument(
        "--steps", nargs=2, type=int, metavar=("A", "B"), help="pair those of these validations"
    )
    compare.add_argument("--json", action="store_true", help="print the scores as JSON")
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    top = parser()
    args, rest = top.parse_known_args(arguments, argparse.Namespace(started=time.monotonic()))
    if rest and (not hasattr(args, "overrides") or any(word.startswith("-") for word in rest)):
        top.error(f"unrecognized arguments: {printable(' '.join(rest))}")
    if rest:  # Overrides may also follow an option.
        args.overrides += rest
    home, name = args.handler
    try:
        command = getattr(importlib.import_module(f"grpojax.cli.{home}"), f"{name}_command")
        with masking_output():
            return int(command(args))
    except (Refusal, RunFailure, OSError) as problem:
        if not isinstance(problem, BrokenPipeError):
            print(f"error: {printable(str(problem))}", file=sys.stderr)
        return 2 if isinstance(problem, Refusal) else 1
    except KeyboardInterrupt:
        return 130


def run(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command as the whole program."""
    # Otherwise transformers warns that it finds no PyTorch.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be ASCII.
    faulthandler.enable(2, all_threads=False)
    status = 1
    try:
        status = main(arguments)
    finally:
        threading.Thread(target=_leave_anyway, args=[status], daemon=True).start()
    sys.exit(status)


def _leave_anyway(status: int) -> None:
    """Python waits for ever for the threads and processes that users' functions have left."""
    time.sleep(_GRACE_SECONDS)
    for child in multiprocessing.active_children():
        child.kill()
    if any(not t.daemon and t is not threading.main_thread() for t in threading.enumerate()):
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
