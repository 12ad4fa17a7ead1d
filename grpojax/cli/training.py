"""The commands that load weights: train, eval, serve and export."""

import json
import os
from argparse import Namespace

from grpojax.config.loading import load, parse_overrides
from grpojax.records.folder import RunFolder
from grpojax.runtime.buckets import place
from grpojax.runtime.text import printable


def train_command(args: Namespace) -> int:
    """Train, or resume."""
    config = load(args.config, parse_overrides(args.overrides))
    from grpojax.planning.python_objects import PythonObjects
    from grpojax.training.start import start

    return start(config, PythonObjects(), args.started).exit_status


def eval_command(args: Namespace) -> int:
    """Score a config's model, or a run's step, on the validation rows."""
    from grpojax.training.evaluation import evaluate

    figures = evaluate(
        args.run_or_config,
        step=args.step,
        overrides=parse_overrides(args.overrides),
        out=args.out,
        trust_run=args.trust_run,
    )
    if args.json:
        print(json.dumps(figures))
        return 0
    bounds, kept = figures.pop("interval"), figures.pop("completions", None)
    rows, scored = figures.pop("rows"), figures.pop("scored_rows")
    counted = f"{rows} rows" if scored == rows else f"{scored} of {rows} rows scored"
    print(f"step {figures.pop('step')}: {counted} × {figures.pop('samples')} samples")
    print(
        f"reward {figures.pop('reward'):.4f}"
        + (f" (95% interval {bounds[0]:.4f} to {bounds[1]:.4f})" if bounds else "")
    )
    print(printable(f"A sample passes if {figures.pop('pass_reward')} is 1 or more."))
    for name in sorted(figures, key=lambda name: not name.startswith(("pass@", "maj@"))):
        print(printable(f"{name} {figures[name]:.4f}"))
    if kept:
        print(printable(f"The completions are in {kept}."))
    return 0


def serve_command(args: Namespace) -> int:
    """Serve a run's step, until Ctrl-C."""
    folder, overrides = RunFolder.open(args.run), parse_overrides(args.overrides)
    from grpojax.rollout.endpoint.server import Access
    from grpojax.training.serving import serve

    def announce(step: int, access: Access) -> None:
        url, key = access.base_url, access.api_key
        print(printable(f"Serving step {step} of {args.run}. Ctrl-C stops it."))
        print(f"export OPENAI_BASE_URL={url} OPENAI_API_KEY={key}")
        print(f"export ANTHROPIC_BASE_URL={url} ANTHROPIC_API_KEY={key}", flush=True)

    serve(folder, args.step, args.port, overrides, args.trust_run, announce)
    return 0


def export_command(args: Namespace) -> int:
    """Write a run's model or adapter."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # A GPU may be busy with the run itself.
    from grpojax.training.stored import portable_config
    from grpojax.training.weights import choose_step, export_run

    out, folder = place(args.out), RunFolder.open(args.run)
    config = load(portable_config(folder), parse_overrides(args.overrides))
    step = choose_step(folder, config, args.step)
    export_run(folder, config, step, out, args.adapter, args.dtype)
    print(printable(f"Wrote step {step} to {args.out}."))
    if config.rollout.stop:  # In generation_config.json they would make a plain `generate` raise.
        print(printable(f"Pass the run's stop strings when you sample: {config.rollout.stop}"))
    return 0
