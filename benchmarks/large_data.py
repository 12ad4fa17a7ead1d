"""`grpojax check` on files of distinct conversations: a first start, a second, and their memory."""

import argparse
import json
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download
from transformers import PreTrainedTokenizerFast

from benchmarks.job import MODEL, REVISION

_SAMPLED_ROWS, _ROWS_AT_ONCE = 10_000, 500


def write_chats(gsm8k: Path, path: Path, megabytes: float, solutions: int) -> int:
    """Write numbered questions, each answered by so many solutions. Count the rows."""
    problems = [json.loads(line) for line in gsm8k.read_text().splitlines()]
    draws, count, size = random.Random(0), 0, 0
    with path.open("w") as file:
        while size < megabytes * 1e6:
            drawn = draws.sample(problems, solutions)
            messages = [
                {"role": "user", "content": f"{count}. {drawn[0]['question']}"},
                {"role": "assistant", "content": "\n\n".join(one["answer"] for one in drawn)},
            ]
            size += file.write(json.dumps({"messages": messages}) + "\n")
            count += 1
    return count


def tokenizer_alone(model: str, path: Path, rows: int) -> dict[str, float]:
    """Time `encode_batch` on all cores, on rendered rows. A sample stands for all."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    with path.open() as file:
        chats = [json.loads(line)["messages"] for line in islice(file, _SAMPLED_ROWS)]
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    wall, cpu, scale = time.perf_counter(), time.process_time(), rows / len(texts)
    for first in range(0, len(texts), _ROWS_AT_ONCE):
        tokenizer.backend_tokenizer.encode_batch(texts[first : first + _ROWS_AT_ONCE])
    return {
        "wall": (time.perf_counter() - wall) * scale,
        "cpu": (time.process_time() - cpu) * scale,
    }


def start(config: Path) -> dict[str, float]:
    """Time the command, and watch the memory of all its processes, apart from mapped files."""
    command = [sys.executable, "-m", "grpojax", "check", str(config), "--json"]
    variables = os.environ | {"XDG_CACHE_HOME": str(config.parent)}
    wall, cpu, peak = time.perf_counter(), _children_cpu(), 0
    process = psutil.Popen(command, env=variables, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            peak = max(peak, sum(map(_unmapped_bytes, [process, *process.children()])))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(process.returncode)
    return {"wall": time.perf_counter() - wall, "cpu": _children_cpu() - cpu, "peak": peak}


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _unmapped_bytes(process: psutil.Process) -> int:
    """Pages that forks share count once."""
    found = re.search(r"Pss_Anon: *(\d+)", Path(f"/proc/{process.pid}/smaps_rollup").read_text())
    return int(found[1]) * 1024 if found else 0


def measure(args: argparse.Namespace, model: str, megabytes: float) -> dict[str, float]:
    """Print one size's line of the table, and give the figures of its first start."""
    with tempfile.TemporaryDirectory() as scratch:
        data, config = Path(scratch, "chats.jsonl"), Path(scratch, "job.yaml")
        rows = write_chats(args.gsm8k, data, megabytes, args.solutions)
        job = {"model": {"name": model}, "algorithm": {"name": "sft"}}
        config.write_text(json.dumps(job | {"data": {"train": data.name, "validation": 100}}))
        alone, first, second = tokenizer_alone(model, data, rows), start(config), start(config)
        kept = sum(path.stat().st_size for path in Path(scratch).rglob("*.arrow"))
    cells = [
        f"{megabytes:g} MB, {rows:,} rows",
        *(f"{one['wall']:.1f} s ({one['cpu']:.1f})" for one in (alone, first, second)),
        _ratios(first, alone),
        _ratios(second, first),
        f"{first['peak'] / 1e6:.0f} MB",
        f"{kept / 1e6:.0f} MB",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return first


def _ratios(one: dict[str, float], other: dict[str, float]) -> str:
    return f"{one['wall'] / other['wall']:.3f} ({one['cpu'] / other['cpu']:.3f})"


def main() -> None:
    """Print a table. CPU times, and their ratios, stand in brackets."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl, whose text is used")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[300, 3000])
    parser.add_argument("--solutions", type=int, default=9, help="in a row; 9 make it 3 kB")
    args = parser.parse_args()
    model = snapshot_download(MODEL, revision=REVISION, allow_patterns=["*.json"])
    heads = "Data", "Tokenizer", "First", "Second", "First / tokenizer", "Second / first"
    print(f"| {' | '.join(heads)} | Peak memory | Cache |\n{'| --- ' * 8}|")
    found = [measure(args, model, megabytes) for megabytes in args.megabytes]
    memory = found[-1]["peak"] / found[0]["peak"]
    print(f"Last size / first: time {_ratios(found[-1], found[0])}, memory {memory:.3f}.")


if __name__ == "__main__":
    main()
