"""The commands that read run folders: status, explain, report, verify and compare."""

import json
import os
from argparse import Namespace

from grpojax.errors import Refusal
from grpojax.records import audit, explain, files, report, status
from grpojax.records.folder import CHAIN, RunFolder, write_file
from grpojax.runtime.buckets import place
from grpojax.runtime.text import printable


def status_command(args: Namespace) -> int:
    """Say where a run stands."""
    print(printable("\n".join(status.describe(RunFolder.open(args.run)))))
    return 0


def explain_command(args: Namespace) -> int:
    """Say what went wrong, and where the time went."""
    found = explain.explain(RunFolder.open(args.run))
    if args.json:
        print(json.dumps([one._asdict() for one in found]))
    else:
        print(
            printable(
                "\n\n".join(map(str, found)) or "No fault and no long wait shows in the logs."
            )
        )
    return 0


def report_command(args: Namespace) -> int:
    """Write the HTML report."""
    out = place(args.out) if args.out else place(args.runs[0]) / "report.html"
    write_file(out, report.page([RunFolder.open(run) for run in args.runs]).encode())
    print(printable(f"Wrote {out}."))
    return 0


def verify_command(args: Namespace) -> int:
    """Name the first broken link of a run's chain."""
    folder = RunFolder(args.run)
    if broken := audit.first_broken_link(folder, not args.skip_inputs):
        print(printable(f"Broken: {broken}."))
        return 1
    links = folder.lines(CHAIN)
    scope = ", but not the inputs" if args.skip_inputs else ""
    print(f"Verified {len(links)} links{scope}. The head is {files.sha256(links[-1])}.")
    return 0


def compare_command(args: Namespace) -> int:
    """Name the first difference between two runs, or compare their held-out scores."""
    if args.scores or args.steps:
        return _compare_scores(args)
    if args.json:
        raise Refusal("--json goes with --scores.")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # A GPU may be busy with a run.
    difference = audit.first_difference(RunFolder.open(args.run_a), RunFolder.open(args.run_b))
    print(
        printable(f"Different: {difference}.")
        if difference
        else "Identical: samples, losses, weights and optimizer state."
    )
    return int(bool(difference))


def _compare_scores(args: Namespace) -> int:
    from grpojax.records.paired import compared, read_scores  # SciPy takes long to import.

    paths = map(place, (args.run_a, args.run_b))
    (a, one), (b, other) = map(read_scores, paths, args.steps or (None, None))
    figures = compared(one, other)
    if args.json:
        print(json.dumps(figures))
        return 0
    print(printable(f"A: {a} ({len(one)} rows)\nB: {b} ({len(other)} rows)"))
    for name, x in figures.items():
        bounds = (
            " (95% interval {:+.4f} to {:+.4f})".format(*x["interval"]) if x["interval"] else ""
        )
        change = f"{x['a']:.4f} → {x['b']:.4f}, by {x['difference']:+.4f}{bounds}"
        rows = f"of {x['rows']} shared rows, {x['better']} rose and {x['worse']} fell"
        print(printable(f"{name}: {change}; {rows}"))
    if not {*figures} >= {name for side in (one, other) for row in side.values() for name in row}:
        print("The two sides have different reward functions, so their totals may not compare.")
    return 0
