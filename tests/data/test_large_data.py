"""The cache of prepared rows. Here a dozen rows count as large."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from datetime import date

import pytest

from grpojax import Refusal, RunFailure
from grpojax.chat.tokenizer import Tokenizer
from grpojax.config.loading import load
from grpojax.data import cache, prepared, reading
from grpojax.data.dataset import Rows
from grpojax.planning.lineage import Lineage
from grpojax.planning.plan import make_plan
from grpojax.planning.python_objects import PythonObjects
from tests import agents

pytestmark = pytest.mark.slow
ROWS = [
    {"prompt": f"{n} + 1?", "completion": "=" * n + "!", "chosen": "a" * n, "rejected": "b"}
    for n in range(1, 14)
]
SFT = {"algorithm.name": "sft", "rewards": []}
WRITER = """
import sys
from grpojax.data import cache

def write(file):
    file.write(sys.argv[1].encode())
    file.flush()
    print("writing", flush=True)
    sys.stdin.readline()
    file.write(b"ARROW1")

print(cache.mapped("key", write)[:].decode())
"""


class Starts:
    """Plans a job. `built` names the work that the last start did not find in the cache."""

    def __init__(self, job, monkeypatch):
        self.job, self.built, self.cache = job, [], job.folder / "cache/grpojax/data"
        self.file, write = job.folder / "rows.jsonl", prepared._write
        self.save(ROWS)
        job.edit(rollout={"max_new_tokens": 20})

        def noted(task, *rest):
            self.built.append(task.progress.split()[-1].strip("."))
            write(task, *rest)

        monkeypatch.setattr(prepared, "_write", noted)

    def save(self, rows):
        self.file.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def __call__(self, **keys):
        self.built.clear()
        return make_plan(load(self.job.file, keys))

    def transform(self, code):
        (self.job.folder / "change.py").write_text(code)
        return {"data.transform": f"{self.job.folder}/change.py:change"}


@pytest.fixture(autouse=True)
def all_data_is_large(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(reading, "BATCH_ROWS", 3)
    monkeypatch.setattr(reading, "SMALL_BATCHES", 1)
    monkeypatch.setattr(prepared, "_MAX_FORKS", 2)
    monkeypatch.setattr("grpojax.data.prompts._BATCH_ROWS", 4)


@pytest.fixture
def start(job, monkeypatch):
    return Starts(job, monkeypatch)


def all_of(plan):
    """Give all that a run takes from its data."""
    data = plan.data
    found = [data.dropped, data.weights, plan.config.rollout, plan.memory_plan.prompt_tokens]
    drawn = data.draw(0, 30, {}, {})[0]
    for side, prompts in ((data.train, drawn), (data.validation, list(data.validation))):
        found += [side.digests, [(p.row, p.text, p.ids.tolist(), p.index) for p in prompts]]
        for one in (x for p in prompts if data.demonstrations for x in side.episodes(p)):
            [branch] = one.branches
            arrays = one.prompt.ids, branch.prompt.ids, branch.ids, branch.sampled
            found += [one.text, one.transcript, one.prompt.row, [x.tolist() for x in arrays]]
    return found


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"algorithm.name": "distill", "algorithm.teacher": "self"}
        | {"algorithm.teacher_context": "chosen", "data.max_prompt_tokens": 24},
        SFT | {"rollout.max_new_tokens": 12},
        SFT | {"algorithm.name": "dpo", "rollout.group_size": 2},
    ],
    ids=["grpo", "distill", "sft", "dpo"],
)
def test_the_cache_gives_what_memory_gives(start, monkeypatch, caplog, keys):
    mixture = [{"source": str(start.file), "name": name} for name in "ab"]
    keys = keys | {"data.train": mixture, "data.validation": 2, "data.overlong": "drop"}
    keys |= start.transform("def change(row): return None if '3' in row['prompt'] else {}")

    def started():
        caplog.clear()
        return all_of(start(**keys)), caplog.messages

    first = started()
    assert start.built[:2] == ["read", "tokenized"] and "dropped 2 of 13" in caplog.text
    with monkeypatch.context() as patched:
        patched.setattr(Tokenizer, "fitting", None)
        assert started() == first and not start.built
    monkeypatch.setattr(reading, "SMALL_BATCHES", 99)
    shutil.rmtree(start.cache)
    assert started() == first and not start.cache.exists()


def test_a_run_on_cached_rows_resumes_on_rows_in_memory_and_ends_the_same(start, monkeypatch):
    start.job.edit(algorithm={"name": "sft"}, rewards=[], data={"validation": 2})
    start.job.train(run__stop_after=2)
    assert start.built
    monkeypatch.setattr(reading, "SMALL_BATCHES", 99)
    start.job.train()
    start.job.train("other")
    assert start.job.difference() is None


def test_whatever_shapes_the_tokens_is_in_the_key(start, monkeypatch, models, tmp_path):
    model = shutil.copytree(models(), tmp_path / "model")
    template, words = tmp_path / "own.jinja", tmp_path / "words.txt"
    template.write_text("{{ strftime_now('%Y') }}{{ tools }}{{ messages[-1].content }}")
    keys = {"model.name": str(model), "data.chat_template": str(template)}
    reads = f"def change(row): return {{'prompt': row['prompt'] + open({str(words)!r}).read()}}"
    words.write_text("a")
    keys |= start.transform(reads)

    def last_prompt(*built):
        prompt = start(**keys).train[-1]
        assert start.built == list(built)
        return prompt.text

    monkeypatch.setattr(Lineage, "day", date(2031, 5, 6))
    assert last_prompt("read", "tokenized") == "2031None13 + 1?a"
    keys |= {"run.seed": 5, "train.learning_rate": 0.5, "data.overlong": "drop"}
    start.file.touch()
    assert last_prompt() == "2031None13 + 1?a"
    start.save([*ROWS[:-1], ROWS[-1] | {"prompt": "Sesame0123"}])
    assert last_prompt("read", "tokenized") == "2031NoneSesame0123a"
    words.write_text("b")
    assert last_prompt("read", "tokenized") == "2031NoneSesame0123b"
    start.transform(reads.replace("row['prompt']", "row['prompt'].replace('Se', 'The')"))
    assert last_prompt("read", "tokenized") == "2031NoneThesame0123b"
    monkeypatch.setattr("grpojax.runtime.masking._spellings", ("unrelated0123",))
    assert last_prompt() == "2031NoneThesame0123b"
    monkeypatch.setattr("grpojax.runtime.masking._spellings", ("Thesame0123",))
    assert last_prompt("tokenized") == "2031None[key]b"
    monkeypatch.setattr(Lineage, "day", date(2032, 5, 6))
    assert last_prompt("tokenized") == "2032None[key]b"
    template.write_text("{{ tools }}:{{ messages[-1].content }}")
    assert last_prompt("tokenized") == "None:[key]b"
    with (model / "tokenizer.json").open("a") as file:
        file.write("\n")
    last_prompt("tokenized")
    monkeypatch.setattr(cache, "_code", lambda: ["another release"])
    last_prompt("read", "tokenized")


def test_a_tools_description_is_in_the_key(start, tmp_path):
    template, tools = tmp_path / "own.jinja", tmp_path / "tools.py"
    template.write_text(agents.template("qwen3"))
    keys = {"environment.tools": [f"{tools}:look"], "data.chat_template": str(template)}
    keys |= {"environment.parser": "hermes", "data.max_prompt_tokens": 900}
    for words in ("Look up.", "Look down."):
        tools.write_text(f"def look() -> str:\n    '''{words}'''")
        assert words in start(**keys).train[0].text


def test_an_image_file_that_changes_is_read_again(start):
    from PIL import Image

    start.save([*ROWS, {"prompt": "What is it?", "image": "a.png"}])

    def size_of_the_last(*built):
        start.built.clear()
        rows = Rows.read(load(start.job.file))
        assert start.built == list(built) and rows.has_images and len(rows.train) == 14
        return rows.train[-1].pictures[0].open().size

    for side in (8, 90):
        Image.new("RGB", (side, 5)).save(start.job.folder / "a.png")
        assert size_of_the_last("read") == size_of_the_last() == (side, 5)
    (start.job.folder / "a.png").unlink()
    with pytest.raises(Refusal, match=r"line 14: .*there is no file"):
        size_of_the_last()


def test_a_transform_sees_every_row_in_order_in_one_process(start):
    code = "seen = []\ndef change(row):\n seen.append(1)\n return {'prompt': str(len(seen))}"
    rows = start(**start.transform(code)).train.rows
    assert [row.prompt for row in rows] == [str(n) for n in range(1, 14)]


def test_a_large_file_of_which_few_rows_are_kept_is_not_read_again(start):
    keys = start.transform("def change(row): return {} if '12' in row['prompt'] else None")
    for built in (["read", "tokenized"], []):
        data = start(**keys).data
        assert ([x.row.prompt for x in data.train], data.dropped) == (["12 + 1?"], 12)
        assert start.built == built


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ('{"prompt": null}\n{"cut', "line 14: 'prompt' must be text"),
        ('{"cut', "line 14: this row is not JSON"),
        ('{"prompt": "a", "completion": " "}', "line 14: 'completion' must be"),
        (json.dumps({"prompt": "a" * 2000, "completion": "b"}), "line 14: .* 1 of 14 rows"),
        (json.dumps({"prompt": "a", "completion": "b" * 30}), "line 14: more than 20 tokens"),
    ],
    ids=lambda text: text[:20],
)
def test_the_first_bad_row_is_named_at_every_start(start, bad, message):
    start.file.write_text(start.file.read_text() + bad)
    for _ in range(2):
        with pytest.raises(Refusal, match=f"rows.jsonl, {message}"):
            start(**SFT)
    assert not list(start.cache.glob("*.partial"))


def test_a_file_that_changes_while_it_is_read_is_not_kept(start):
    code = f"def change(row):\n if '12' in row['prompt']: open({str(start.file)!r}, 'a').write(' ')"
    with pytest.raises(Refusal, match="changed while it was read"):
        start(**start.transform(f"{code}\n return {{}}"))
    assert not list(start.cache.glob("*.arrow"))


def test_a_full_disk_or_a_dead_fork_is_named_and_leaves_nothing(start, monkeypatch):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    write = prepared._write

    def on_a_small_disk(*given):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
        try:
            write(*given)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    with monkeypatch.context() as patched:
        patched.setattr(prepared, "_write", on_a_small_disk)
        with pytest.raises(RunFailure, match=r"File too large.*XDG_CACHE_HOME"):
            start()
    with monkeypatch.context() as patched:
        patched.setattr(reading, "row_of", lambda *_, **__: os._exit(9))
        with pytest.raises(RunFailure, match="process that prepares data died"):
            start()
    assert {path.suffix for path in start.cache.iterdir()} == {".lock"}
    assert len(start().train) == 13


def test_the_cache_is_private_and_a_file_cut_short_is_made_again(start, monkeypatch, capsys):
    monkeypatch.setattr(prepared, "_QUIET_SECONDS", -1)
    start.cache.mkdir(0o777, parents=True)
    wanted = all_of(start())
    assert "data.train: 8 of 13 rows are tokenized." in capsys.readouterr().err
    files = list(start.cache.glob("*.arrow"))
    assert [path.stat().st_mode & 0o077 for path in (start.cache, *files)] == [0, 0, 0]
    for size, path in zip((0, 500), files, strict=True):
        os.truncate(path, size)
    assert all_of(start()) == wanted and len(start.built) == 2
    monkeypatch.setattr(os, "geteuid", lambda: files[0].stat().st_uid + 1)
    assert all_of(start()) == wanted and len(start.built) == 2


@pytest.mark.parametrize("is_killed", [False, True])
def test_of_two_writers_one_waits_and_takes_over_only_if_the_other_is_killed(tmp_path, is_killed):
    def writer(name):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen([sys.executable, "-c", WRITER, name], text=True, **pipes)

    first = writer("first")
    assert first.stdout.readline() == "writing\n"
    second = writer("second")
    assert second.stderr.readline().startswith("Waiting for another process")
    if is_killed:
        first.send_signal(signal.SIGKILL)
        first.wait()
    first.communicate("\n")
    assert second.communicate("\n")[0] == (
        "writing\nsecondARROW1\n" if is_killed else "firstARROW1\n"
    )
    assert sorted(path.suffix for path in tmp_path.glob("cache/*/data/*")) == [".arrow", ".lock"]


@pytest.mark.parametrize("is_full", [False, True])
def test_the_files_unused_for_longest_go_unless_a_run_has_them(tmp_path, monkeypatch, is_full):
    def use(name):
        return cache.mapped(name, lambda file: file.write(f"{name}ARROW1".encode()))

    def files():
        return {path.read_text()[0]: path for path in tmp_path.glob("cache/*/data/*.arrow")}

    in_use = use("a")
    for name in "bcd":
        use(name)
    for name, path in files().items():
        os.utime(path, (0, ord(name)))
    use("b")
    if is_full:  # Two files of 7 bytes are half of what the disk has for the cache.
        monkeypatch.setattr(cache, "disk_usage", lambda _: shutil._ntuple_diskusage(99, 99, 0))
    else:
        monkeypatch.setattr(cache, "MAX_FILES", 3)
    use("e")
    assert sorted(files()) == ["a", "b", "d", "e"] and in_use[:1] == b"a"


def test_a_data_set_is_known_by_its_hash_and_a_list_stays_as_it_is(start):
    from datasets import Dataset

    config, own = load(start.job.file), object()
    rows = Dataset.from_list(ROWS)
    for given, built in ((rows, 2), (rows, 0), (rows.select(range(1, 13)), 2)):
        start.built.clear()
        found = make_plan(config, PythonObjects(train=given)).train
        assert [one.row.prompt for one in found] == list(given["prompt"])
        assert len(start.built) == built
    found = make_plan(config, PythonObjects(train=[row | {"own": own} for row in ROWS])).train
    assert found[12].row.columns["own"] is own
