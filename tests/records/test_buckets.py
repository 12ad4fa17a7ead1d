"""Runs, data, models and exports on a real S3 server."""

import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import grpojax
from grpojax.cli.main import main
from grpojax.config.loading import load
from grpojax.config.sections import DataConfig
from grpojax.data.rows import read_rows
from grpojax.errors import Refusal, RunFailure
from grpojax.records import audit, checkpoints, pieces
from grpojax.records.bucket_storage import BucketStorage
from grpojax.records.folder import RunFolder
from grpojax.runtime import buckets, masking
from grpojax.training import stored
from scripts.faults import Relay
from tests import pictures, s3, tiny
from tests.conftest import ROOT


def take_over(url):
    """Do what another trainer does with a lease that has stood still."""
    other = BucketStorage(url)
    other.owner = "other"
    assert other._claim("other", 0.1, lambda _: True)
    return other


@pytest.fixture
def relay(bucket, s3_server, monkeypatch):
    relay = Relay(s3_server["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
    return relay


def test_every_command_works_on_a_run_whose_model_and_data_are_in_the_bucket_too(
    bucket, job, models, monkeypatch, capsys, tmp_path
):
    def says(*words):
        assert main(list(map(str, words))) == 0, capsys.readouterr()
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    job.edit(data={"validation": 2}, checkpoint={"every_steps": 1, "keep_latest": 2})
    job.train()
    run, model = bucket / "my runs/é#1", s3.upload(models(), bucket / "model")
    RunFolder(bucket).write("data/rows.jsonl", (tmp_path / "rows.jsonl").read_bytes())
    keys = f"run.dir={run}/", f"model.name={model}", f"data.train={bucket}/data/*.jsonl"
    says("train", job.file, *keys, "run.stop_after=2", "run.loggers=[tensorboard]")
    shutil.rmtree(tmp_path / "cache")
    says("check", job.file, *keys)
    result = grpojax.train(run / "config.yaml", overrides={"run.stop_after": None})
    assert (result.dir, [line["step"] for line in result.metrics]) == (run, [1, 2, 3])
    shutil.rmtree(tmp_path / "cache")

    assert "Verified" in says("verify", run)
    assert "Identical" in says("compare", run, "run")
    assert "by +0.0000" in says("compare", run, "run", "--scores")
    assert "finished" in (status := says("status", run)) and "checkpoints: 2, 3" in status
    assert says("explain", run).startswith("truncation")
    assert says("report", run) == f"Wrote {run}/report.html.\n"
    figures = json.loads(says("eval", run, "--json", "--out", bucket / "eval.jsonl"))
    assert figures["reward"] == result.validation[-1]["validation/reward"]
    assert len(RunFolder(bucket).records("eval.jsonl")) == 2 * figures["samples"]
    scored = says("score", run / "samples/step_000001.jsonl", "--reward", "rewards.py:digits")
    assert scored == says("score", "run/samples/step_000001.jsonl", "--reward", "rewards.py:digits")
    says("prepare", bucket / "data", bucket / "split", "--train", 3, "--validation", 2)
    assert len(RunFolder(bucket).records("split/train.jsonl")) == 3
    says("export", run, bucket / "out")
    says("export", "run", "out")
    weights = RunFolder(bucket).content("out/model.safetensors")
    assert weights == Path("out/model.safetensors").read_bytes()
    assert main(["export", run, bucket / "out"]) == 2 and "in use" in capsys.readouterr().err

    log = RunFolder(run).content("logs/trainer_0.log").decode()
    assert "Stopped after step 2" in log and "Finished after step 3" in log
    assert len(RunFolder(run).names("tensorboard")) == 1
    assert not Path("s3:").exists()
    copy = Path(buckets.local_copy(run))
    kept = b"".join(path.read_bytes() for path in copy.rglob("*") if path.is_file())
    assert s3.KEY.encode() not in kept and s3.SECRET.encode() not in kept

    downloaded = f"{copy.parent}/planted.py:reward"
    with pytest.raises(Refusal, match="would run the code in"):
        stored.refuse_what_needs_trust(
            RunFolder(run), load(job.file, {"rewards": [downloaded]}), ()
        )

    # A run may be copied in either direction, and forked there.
    for name, parent in {bucket / "fork": s3.upload("run", bucket / "copy"), "fork": copy}.items():
        says("train", job.file, f"run.dir={name}", f"run.resume_from={parent}/checkpoints/2")
        arrays = checkpoints.read_arrays(RunFolder(name).checkpoint(3))
        np.testing.assert_equal(arrays, job.arrays())
    RunFolder(bucket).write("data/rows.jsonl", b"{}\n")
    assert f"{bucket}/data/rows.jsonl differs" in audit.first_broken_link(RunFolder(run))


@pytest.mark.slow
def test_a_later_stage_and_a_users_loop_resume_from_the_bucket_alone(bucket, job, tmp_path):
    first = grpojax.train(job.file, overrides={"run.dir": bucket / "first", "train.steps": 1})
    keys = {"run.dir": bucket / "second", "model.name": first.dir}
    with grpojax.Trainer(job.file, overrides=keys) as trainer:
        trainer.save({"mine": 1})
    RunFolder(bucket).delete("first")
    shutil.rmtree(tmp_path / "cache")
    with grpojax.Trainer(job.file, overrides=keys) as trainer:
        assert trainer.state == {"mine": 1}
    assert audit.first_broken_link(RunFolder(bucket / "second")) is None


@pytest.mark.slow
@pytest.mark.extra
def test_two_hosts_that_share_no_folder_end_as_they_do_on_one_disk(job, models, weed):
    private = ["unshare", "--net", "--mount", "--map-root-user"]
    if not shutil.which("ip") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("this user cannot make network namespaces, or has no `ip`")
    job.edit(checkpoint={"every_steps": 1})
    tiny.train_pair(job, "run")
    command = [*private, sys.executable, "-m", "tests.two_hosts", weed, job.folder, models()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Verified" in done.stdout and "Identical" in done.stdout


@pytest.mark.slow
@pytest.mark.extra
def test_of_two_trainers_one_runs_and_after_a_long_pause_it_harms_no_successor(bucket, job):
    def start(*words, **options):
        return tiny.grpojax_command("train", job.file, f"run.dir={bucket}", *words, **options)

    job.edit(checkpoint={"every_steps": 1})
    both = [start("train.steps=100000") for _ in range(2)]
    try:
        while all(one.poll() is None for one in both):
            time.sleep(0.1)
        runs, refused = sorted(both, key=lambda one: one.poll() is not None)
        assert "another run" in tiny.finish(refused, 2)
        assert any(line.startswith("step 3/") for line in runs.stdout)
        runs.send_signal(signal.SIGSTOP)
        steps = len(RunFolder(bucket).lines("metrics.jsonl")) + 2
        tiny.finish(start(f"train.steps={steps}"))
        before = bucket.objects()
        runs.send_signal(signal.SIGCONT)
        assert "lost its lease" in tiny.finish(runs, 1)
    finally:
        for one in both:
            one.kill()
    after = bucket.objects()
    assert all(one in after for one in before)
    assert RunFolder(bucket).read("proof.json")["completed_steps"] == steps


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pieces_are_read_by_orbax_and_onto_another_mesh(dtype, bucket, monkeypatch):
    def sharded(shape, *axes):
        mesh = Mesh(np.array(jax.devices()[: np.prod(shape)]).reshape(shape), ("a", "b"))
        return NamedSharding(mesh, PartitionSpec(*axes))

    monkeypatch.setattr(pieces, "_PIECE_BYTES", 40)
    folder, values = RunFolder(bucket), np.arange(2 * 12 * 12).reshape(2, 12, 12).astype(dtype)
    count = jax.device_put(np.int32(7), sharded((2, 2)))
    arrays = {"p": {"w.x": jax.device_put(values, sharded((2, 2), None, "a"))}, "count": count}
    hashes = pieces.write(folder, 1, pieces.on_host(arrays, is_leader=True))
    assert len(hashes) > 10 and hashes == folder.hashes(folder.names("checkpoints"))
    found = checkpoints.read_arrays(folder.checkpoint(1))
    np.testing.assert_equal(found, {"p/w.x": values, "count": 7})
    like = jax.ShapeDtypeStruct(values.shape, dtype, sharding=sharded((3, 2), None, "a", "b"))
    back = pieces.read(folder, 1, {"p": {"w.x": like}})["p"]["w.x"]
    assert back.sharding == like.sharding and np.array_equal(back, values)


def test_of_many_who_ask_for_the_lease_at_once_exactly_one_gets_it(bucket, monkeypatch):
    monkeypatch.setenv("GRPOJAX_LEASE_SECONDS", "1000")
    together, answers = threading.Barrier(4), []

    def ask(_):
        together.wait()
        try:
            with (store := BucketStorage(bucket)).lock() as owner:
                answers.append("runs")
                while len(answers) < 4:  # It renews sooner than it would by itself.
                    assert store._claim(owner, 1000)
        except BlockingIOError:
            answers.append("is refused")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(ask, range(4)))
    assert sorted(answers) == ["is refused"] * 3 + ["runs"]


def test_a_trainer_whose_lease_was_taken_changes_nothing(bucket):
    leader, follower = RunFolder(bucket), RunFolder(bucket)
    with leader.locked() as lease, follower.writing_logs(lease):
        leader.append("log.jsonl", b"1\n")
        other = take_over(bucket)
        for folder in (leader, follower, RunFolder(bucket)):
            for change in (folder.write, folder.append):
                with pytest.raises(RunFailure, match="lost its lease"):
                    change("log.jsonl", b"late\n")
            with pytest.raises(RunFailure, match="lost its lease"):
                folder.delete("log.jsonl")
    assert other.read("log.jsonl").read() == b"1\n"
    assert RunFolder(bucket).read(".lease")["owner"] == "other"
    with RunFolder(bucket).locked():  # The other never renews it, as if it had been killed.
        assert RunFolder(bucket).read(".lease")["owner"] not in ("other", lease)


@pytest.mark.parametrize("name", ["old", "new"])
def test_nor_does_one_that_slept_between_its_look_at_the_lease_and_its_write(name, bucket):
    sleeper = BucketStorage(bucket)
    check = sleeper._check_lease

    def check_and_sleep(store):
        check(store)
        take_over(bucket).write(name, b"the successor's")

    with sleeper.lock():
        sleeper.write("old", b"first")
        sleeper._check_lease = check_and_sleep
        with pytest.raises(RunFailure, match="lost its lease"):
            sleeper.write(name, b"late")
    assert RunFolder(bucket).content(name) == b"the successor's"


def test_a_server_that_ignores_conditions_is_refused(bucket, monkeypatch):
    monkeypatch.setattr("grpojax.records.bucket_storage._if_it", lambda _: "overwrite")
    with pytest.raises(Refusal, match="ignores conditional writes"), RunFolder(bucket).locked():
        pass


def test_an_outage_is_waited_out_and_one_that_lasts_is_named(bucket, relay, monkeypatch):
    with (folder := RunFolder(bucket)).locked(), ThreadPoolExecutor(1) as thread:
        folder.append("log.jsonl", b"1\n")
        with relay.outage():
            appending = thread.submit(folder.append, "log.jsonl", b"2\n")
            relay.turned_away.wait()
        appending.result()
        monkeypatch.setenv("GRPOJAX_OUTAGE_SECONDS", "0.2")
        with relay.outage(), pytest.raises(RunFailure, match=f"{bucket} could not be reached"):
            folder.append("log.jsonl", b"3\n")
    assert RunFolder(bucket).content("log.jsonl") == b"1\n2\n"


def test_a_profiles_keys_are_used_and_masked(bucket, s3_server, monkeypatch, tmp_path):
    settings = f"aws_access_key_id = {s3.KEY}\naws_secret_access_key = {s3.SECRET}"
    (tmp_path / "aws").write_text(f"[profile mine]\n{settings}\n")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    monkeypatch.setenv("AWS_PROFILE", "mine")
    monkeypatch.setattr(masking, "_spellings", ())
    assert RunFolder(bucket).write("a", b"1") and RunFolder(bucket).content("a") == b"1"
    assert masking.masked([s3.KEY, s3.SECRET]) == ["[key]", "[key]"]


def test_a_local_copy_follows_the_bucket_and_fetches_only_what_changed(bucket):
    def matches(pattern):
        local = Path(buckets.local_copy(f"{bucket}/rows/{pattern}"))
        return {path.name: path.read_text() for path in local.parent.glob(local.name)}

    folder = RunFolder(bucket / "rows")
    for name in ("a.jsonl", "b.jsonl", "c.jsonl", "d.txt"):
        folder.write(name, b"old")
    assert matches("*.jsonl") == dict.fromkeys(["a.jsonl", "b.jsonl", "c.jsonl"], "old")
    kept = Path(buckets.local_copy(bucket / "rows/c.jsonl"))
    before = kept.stat()
    folder.write("a.jsonl", b"new")
    folder.delete("b.jsonl")
    assert matches("*.jsonl") == {"a.jsonl": "new", "c.jsonl": "old"}
    assert kept.stat().st_ino == before.st_ino and not kept.with_name("d.txt").exists()
    assert buckets.origin(kept) == bucket / "rows/c.jsonl"


def test_data_is_named_by_its_url_and_a_row_finds_the_image_beside_it(bucket):
    def read(folder, name, content):
        RunFolder(folder).write(name, content)
        return read_rows(folder, "data.train", DataConfig(train=folder))

    RunFolder(bucket).write("rows/a.png", pictures.saved(pictures.noise(0)))
    [row] = read(bucket / "rows", "a.jsonl", b'{"prompt": "<image>?", "images": ["a.png"]}')
    assert (row.origin, len(row.pictures)) == (f"{bucket}/rows/a.jsonl, line 1", 1)
    faults = [
        ("a.jsonl", b'{"prompt": "?"}\n{"prompt": 1}', "/a.jsonl, line 2: 'prompt' must be"),
        ("a.jsonl", b"\n", "/a.jsonl has no rows"),
        ("a.csv", b"prompt,answer\n1,2,3", "/a.csv, line 2 has 3 cells"),
        ("a.parquet", b"?", "/a.parquet is not readable"),
        ("test.jsonl", b"?", " has only validation and test splits"),
        ("a.txt", b"?", " holds no .jsonl"),
    ]
    for number, (name, content, message) in enumerate(faults):
        with pytest.raises(Refusal, match=f"{bucket}/{number}{message}"):
            read(bucket / str(number), name, content)


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        ("status BUCKET/none", {}, "BUCKET/none is not a run folder: it does not exist"),
        ("status BUCKET-none/run", {}, "BUCKET-none"),
        ("train job.yaml data.train=BUCKET/none", {}, "BUCKET/none does not exist"),
        ("train job.yaml model.name=BUCKET/none", {}, "BUCKET/none does not exist"),
        ("train job.yaml run.dir=s3://me:wrong-0123@b/run", {}, "Write s3://BUCKET/NAME"),
        ("train job.yaml run.dir=BUCKET/../run", {}, "Write s3://BUCKET/NAME"),
        ("train job.yaml run.dir=s3://", {}, "Write s3://BUCKET/NAME"),
        ("status BUCKET/run", {"AWS_SECRET_ACCESS_KEY": "wrong-0123"}, "your credentials"),
        ("status BUCKET/run", {"AWS_ACCESS_KEY_ID": "wrong-0123"}, "your credentials"),
        ("status BUCKET/run", {"AWS_PROFILE": "none"}, "profile (none) could not be found"),
        ("status BUCKET/run", {"GRPOJAX_OUTAGE_SECONDS": "long"}, "must be a positive number"),
    ],
)
def test_bad_input_is_named_and_no_key_is(
    words, variables, message, bucket, job, monkeypatch, capsys
):
    monkeypatch.chdir(job.folder)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(words.replace("BUCKET", bucket).split()) == 2
    said = capsys.readouterr().err
    assert message.replace("BUCKET", bucket) in said or message in said
    assert not any(key in said for key in ("wrong-0123", s3.KEY, s3.SECRET))
