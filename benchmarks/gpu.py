"""A first hour on one GPU: the kernels' checks, a real train, stop and resume, and the benchmarks.

It needs no network and no vLLM. Parts run in the order of their value, until `--minutes` are over.
Each result goes to a JSON file as it comes, and the same command goes on where it stopped.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Until the wheels are unpacked, only the standard library may be imported.
    from benchmarks.gpu_parts import Bench

_PART_SECONDS = 330
"""A part that takes longer has failed. It would otherwise use up every later call too."""
_LEAST_SHARE = 0.05
"""With less of the call's time left, no further part begins."""


class Results:
    """The JSON file: the `setting` of all its figures, and what each of the `parts` has given."""

    def __init__(self, path: Path, setting: dict[str, Any]) -> None:
        self._path, self._setting = path, setting
        stored = (
            json.loads(path.read_text()) if path.exists() else {"setting": setting, "parts": {}}
        )
        if not isinstance(stored, dict) or stored.get("setting") != setting:
            raise ValueError(f"It does not hold results for {json.dumps(setting)}")
        self.parts: dict[str, dict[str, Any]] = stored["parts"]
        path.parent.mkdir(parents=True, exist_ok=True)

    def status(self, name: str) -> str:
        """Give `done`, `failed` or `unfinished`."""
        return str(self.parts.get(name, {}).get("status", "unfinished"))

    def write(self, name: str, part: dict[str, Any]) -> None:
        """Replace a part's entry. The file is whole at every moment."""
        self.parts[name] = part
        partial = self._path.with_name(f"{self._path.name}.partial")
        partial.write_text(json.dumps({"setting": self._setting, "parts": self.parts}, indent=1))
        partial.replace(self._path)


def use_wheels(wheels: list[Path], site: Path) -> None:
    """Unpack wheels where this process and its children find them first."""
    options = "--quiet", "--no-index", "--no-deps", "--no-compile", "--root-user-action=ignore"
    install = sys.executable, "-m", "pip", "install", *options, "--target", site
    if subprocess.run([*install, *wheels], check=False).returncode:
        sys.exit("The wheels cannot be installed. Download them again: `make gpu-wheels`.")
    paths = filter(None, [str(site), os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    sys.path.insert(0, str(site))
    importlib.invalidate_caches()


def run_part(name: str, bench: "Bench", results: Results, deadline: float) -> None:
    """Store and print each of a part's results, and then how it ended."""
    from benchmarks.gpu_parts import PARTS

    began, part = time.monotonic(), dict[str, Any](status="unfinished", results=[])
    bench.deadline = min(deadline, began + _PART_SECONDS)
    results.write(name, part)
    try:
        for result in PARTS[name](bench):
            part["results"].append(result)
            results.write(name, part)
            print(f"{name}: {result['summary']}", flush=True)
        part["status"] = "done"
    except RuntimeError as failure:
        if time.monotonic() < deadline:
            part |= {"status": "failed", "failure": str(failure)}
    part["seconds"] = round(time.monotonic() - began)
    results.write(name, part)
    print(
        f"{name}: {part['status']} after {part['seconds']} s. {part.get('failure', '')}", flush=True
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("runs/first_hour.json"))
    parser.add_argument("--wheels", type=Path, help="the folder that `make gpu-wheels` filled")
    parser.add_argument("--parts", nargs="+", help="run only these, even if they are done")
    parser.add_argument("--steps", type=int, default=5, help="measured steps of each benchmark")
    parser.add_argument("--minutes", type=float, default=8.5)
    parser.add_argument("--small", action="store_true", help="tiny shapes, to try it on a CPU")
    return parser


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace, folder: Path) -> int:
    deadline = time.monotonic() + 60 * args.minutes
    if args.steps < 1 or not args.minutes > 0:
        parser.error("--steps and --minutes must be above 0.")
    if args.wheels:
        if not (wheels := sorted(args.wheels.glob("*.whl"))):
            parser.error(f"--wheels: {args.wheels} has no wheels. Run `make gpu-wheels`.")
        use_wheels(wheels, folder / "site")
    try:
        from benchmarks import gpu_parts
    except ModuleNotFoundError as absence:
        parser.error(f"{absence}. Install it, or run `make gpu-wheels` and add `--wheels wheels`.")
    if unknown := [name for name in args.parts or () if name not in gpu_parts.PARTS]:
        parser.error(
            f"--parts: there is no {unknown[0]}. Choose from {', '.join(gpu_parts.PARTS)}."
        )
    gpu = gpu_parts.take_gpu()
    if not (gpu or args.small):
        parser.error("JAX sees no GPU. Add --small to try the command on the CPU.")
    setting = {"device": gpu.name if gpu else "CPU", "small": args.small} | gpu_parts.versions()
    try:
        results = Results(args.results, setting)
    except (ValueError, OSError) as fault:
        parser.error(f"--results {args.results}: {fault}. Name another file.")

    wanted = args.parts or [name for name in gpu_parts.PARTS if results.status(name) != "done"]
    if not args.parts:  # What has failed before is tried again last.
        wanted.sort(key=lambda name: results.status(name) == "failed")
    print(f"For {json.dumps(setting)}:", flush=True)
    bench = gpu_parts.Bench(folder, gpu, args.small, args.steps, bool(args.wheels), results.parts)
    for name in wanted:
        if deadline - time.monotonic() > _LEAST_SHARE * 60 * args.minutes:
            run_part(name, bench, results, deadline)
    by_status: dict[str, list[str]] = {}
    for name in args.parts or gpu_parts.PARTS:
        by_status.setdefault(results.status(name), []).append(name)
    for status, names in sorted(by_status.items()):
        print(f"{status.capitalize()}: {', '.join(names)}.")
    print(f"The results are in {args.results}.")
    if "unfinished" in by_status:
        print("The time is over. Without --parts, the same command goes on from here.")
    return int("failed" in by_status)


def main() -> int:
    """Run the parts that are left. The exit status is 1 if one has failed."""
    parser = _parser()
    with tempfile.TemporaryDirectory() as folder:
        return _run(parser, parser.parse_args(), Path(folder))


if __name__ == "__main__":
    sys.exit(main())
