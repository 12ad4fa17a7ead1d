"""The door to a run folder, on a store that can do only what a bucket can."""

import io
from contextlib import nullcontext

import numpy as np
import pytest

from grpojax.model_input import ModelInput
from grpojax.records import audit, report, status
from grpojax.records.folder import RunFolder
from grpojax.records.progress import PROGRESS, TOKENS, Progress, read_stored, read_tokens
from grpojax.records.storage import LocalStorage
from grpojax.training import resuming
from grpojax.types import Batch, Branch, Episode, Group, Prompt, Row, Score, SourceState, Transcript


class Killed(BaseException):
    pass


class Bucket:
    """Objects in memory. After `changes` changes to them, the process is as good as killed."""

    def __init__(self, objects=(), changes=-1):
        self.objects, self.changes = dict(objects), changes

    def _change(self, name, content):
        if self.changes == 0:
            raise Killed
        self.changes -= 1
        self.objects[name] = content
        if content is None:
            del self.objects[name]

    def read(self, name):
        if name not in self.objects:
            raise FileNotFoundError(name)
        return io.BytesIO(self.objects[name])

    def write(self, name, content, if_absent=False):
        if if_absent and name in self.objects:
            return False
        if callable(content):
            content(file := io.BytesIO())
            content = file.getvalue()
        self._change(name, content)
        return True

    def append(self, name, content):
        self._change(name, self.objects.get(name, b"") + content)

    def list(self, prefix):
        below = [name.removeprefix(f"{prefix}/") for name in self._below(prefix)]
        return sorted({"".join(name.partition("/")[:2]) for name in below})

    def delete(self, name):
        for one in [*self._below(name), *{name} & self.objects.keys()]:
            self._change(one, None)

    def lock(self):
        return nullcontext()

    def _below(self, prefix):
        return sorted(name for name in self.objects if name.startswith(f"{prefix}/") or not prefix)


@pytest.fixture(params=["local", "bucket"])
def store(request, tmp_path):
    return LocalStorage(tmp_path) if request.param == "local" else Bucket()


def test_both_stores_keep_the_promises(store):
    assert store.write("a/b/c", b"1", if_absent=True) and store.write("a/d", b"2")
    assert not store.write("a/d", b"3", if_absent=True)
    for line in (b"4", b"5"):
        store.append("log", line)
    with store.read("a/d") as kept, store.read("log") as log:
        assert (kept.read(), log.read()) == (b"2", b"45")
    assert [store.list(prefix) for prefix in ("", "a", "x")] == [["a/", "log"], ["b/", "d"], []]
    for name in ("a", "x"):
        store.delete(name)
    assert store.list("") == ["log"]
    with pytest.raises(FileNotFoundError):
        store.read("a/d")


def test_a_local_log_grows_in_place(tmp_path):
    folder = RunFolder(tmp_path)
    folder.append("log", b"1\n")
    with (tmp_path / "log").open("rb") as follower:
        folder.append("log", b"2\n")
        assert follower.read() == b"1\n2\n"


def prompt_of(draw, row, opening="", pictures=()):
    ids = np.array([row, *opening.encode()], np.int32)
    return Prompt(Row(str(row), "", "?", None, {}), "?" + opening, ids, row)


def group_of(draw):
    prompt = prompt_of(draw, draw)
    return Group(draw, prompt, (Episode((Branch.given(prompt.ids, [draw, 1]),), score=Score(1.0)),))


def run_to(folder, start, last):
    """Go on as a trainer does, with stand-ins for orbax's files, and keep two checkpoints."""
    with folder.locked():
        origin = resuming.find_origin(folder, start)
        journal = resuming.begin(folder, origin, start)
        for step in range(origin.step + 1, last + 1):
            samples = b'{"group": 0, "prompt": "", "advantage": 0}\n'
            journal.add_step({"step": step, "loss": 0.5}, [group_of(step)], samples, "weights")
            if step % 2:
                continue
            for name in ("manifest.ocdbt", "d/0"):
                folder.write(f"checkpoints/{step}/arrays/{name}", b"%d" % step)
            folder.write_json(f"checkpoints/{step}/{PROGRESS}", Progress(step).to_json())
            folder.seal(step)
            for old in folder.saved_steps()[:-2]:
                folder.remove_checkpoint(old)
            journal.add_checkpoints()
    return origin.step


@pytest.fixture
def start():
    from grpojax.config.loading import load

    config = load({"model": {"name": "m"}, "data": {"train": "r.jsonl"}, "rewards": ["length"]})
    kinds = "model", "teacher", "reward_models", "tokenizer", "tools", "code", "imports", "objects"
    hashes = {kind: {} for kind in kinds} | dict.fromkeys(["rows", "prompts", "demonstrations"])
    plain = {"config": config.model_dump(mode="json"), "hashes": hashes, "chat_template": None}
    empty = "scoring", "versions", "devices", "weights", "sources", "stop_ids"
    return plain | {"planned_steps": 8} | {name: {} for name in empty}


def test_a_kill_between_any_two_changes_to_a_bucket_loses_no_sealed_step(tmp_path, start):
    """The start that is killed also sets aside a damaged checkpoint and the steps after it."""
    path, before = tmp_path / "nowhere", Bucket()
    run_to(RunFolder(path, before), start, 5)
    before.objects["checkpoints/4/arrays/d/0"] = b"damaged"
    unbroken = Bucket(before.objects, 1000)
    assert run_to(RunFolder(path, unbroken), start, 8) == 2
    assert unbroken.objects["set_aside/start_2/checkpoints/4/arrays/d/0"] == b"damaged"

    for changes in range(1000 - unbroken.changes):
        bucket = Bucket(before.objects, changes)
        folder = RunFolder(path, bucket)
        with pytest.raises(Killed):
            run_to(folder, start, 8)
        sound = [step for step in folder.saved_steps() if not folder.damage(step)]
        assert set(folder.saved_steps()) - set(sound) <= {4} and sound
        bucket.changes = -1
        assert run_to(folder, start, 8) == sound[-1]
        assert [line["step"] for line in folder.records("metrics.jsonl")] == [*range(1, 9)]
        assert audit.first_broken_link(folder) is None, changes
        assert bucket.list("checkpoints") == [f"{step}/" for step in folder.saved_steps()]
        assert b"damaged" in bucket.objects.values()
    assert "checkpoints: 6, 8" in status.describe(folder)
    assert [*report._samples(folder, 10**6)["steps"]] == [*range(1, 9)]
    assert not path.exists()


@pytest.mark.parametrize(("lost", "left"), [(4, 2), (2, 4)])
def test_a_checkpoint_that_has_lost_its_seal_is_set_aside(tmp_path, start, lost, left):
    folder = RunFolder(tmp_path)
    run_to(folder, start, 4)
    folder.delete(f"checkpoints/{lost}/seal.json")
    assert f"checkpoints/{lost}" in audit.first_broken_link(folder)
    for name in ("5/arrays/half", "3.saving/arrays/half", "1.removing/half", "notes/mine"):
        folder.write(f"checkpoints/{name}", b"")
    assert run_to(folder, start, 2) == left
    assert folder.content(f"set_aside/start_2/checkpoints/{lost}/arrays/d/0") == b"%d" % lost
    assert sorted(path.name for path in tmp_path.glob("checkpoints/*")) == [str(left), "notes"]
    assert audit.first_broken_link(folder) is None


def test_branches_and_call_logs_come_back_as_they_were_saved(tmp_path):
    def branch(prompt, ids, **more):
        ids = np.array(ids, np.int32)
        return Branch(ModelInput(prompt), ids, -ids.astype(np.float32) / 3, ids % 2 == 0, **more)

    def plain(value):
        if isinstance(value, ModelInput | np.ndarray):
            array = getattr(value, "ids", value)
            return array.dtype, array.tolist()
        if isinstance(value, list | tuple):
            return [plain(one) for one in value]
        return (
            {k: plain(x) for k, x in vars(value).items()} if hasattr(value, "__dict__") else value
        )

    opened = prompt_of(7, 3, " go")
    branches = (
        branch(opened.ids, [2, 3, 4], versions=((0, 1), (2, 2)), turn_ends=(1, 3)),
        branch(np.array([9, 9], np.int32), [6, 8], routes=np.ones((3, 2, 2), np.uint8)),
    )
    transcript = Transcript([{"role": "assistant", "content": "a"}], opening=" go", calls=1)
    calls = [["search", {"hits": ["é", None]}]]
    unfinished = Episode(branches, "", 2, transcript=transcript, call_log=calls, prompt=opened)
    pending = Group(7, prompt_of(7, 3), (unfinished,)), Group(8, prompt_of(8, 0))
    ahead = Batch((group_of(5), group_of(6)), 7, {"reward": 1.0})
    saved = Progress(2, 1, SourceState(cursor=5, ahead=ahead, pending=pending, share=0.5))

    folder = RunFolder(tmp_path)
    folder.write_json(f"checkpoints/2/{PROGRESS}", saved.to_json())
    folder.write(f"checkpoints/2/{TOKENS}", lambda file: np.savez(file, **saved.tokens()))
    tokens = read_tokens(folder, 2)
    assert tokens.keys() == {"ids", "logprobs", "sampled", "prompt_3", "routes_3"}
    assert plain(Progress.read(read_stored(folder, 2), tokens, prompt_of)) == plain(saved)
