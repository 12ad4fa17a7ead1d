"""Two trainer processes on loopback, with two devices each."""

import socket
import time

import pytest

from tests.tiny import Job, assert_close, finish, grpojax_command, start_pair, train_pair

pytestmark = pytest.mark.slow
BEFORE = "fingerprints/before.json"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
AGREEING = """
import pickle, sys, time
from concurrent.futures import ThreadPoolExecutor

import jax, pytest

from grpojax.errors import RunFailure
from grpojax.runtime import hosts as module, phases

me = int(sys.argv[2])
with module.without_gzip():
    jax.distributed.initialize(
        sys.argv[1], 2, me, cluster_detection_method="deactivate",
        coordinator_bind_address=sys.argv[1],
    )
hosts, thread = module.Hosts(me, 2), ThreadPoolExecutor(1)

piece = module._PIECE_BYTES
whole = 2 * piece - len(pickle.dumps(b"x" * piece))
for size in (0, whole - 1, whole, whole + 1, 3 * piece):
    assert hosts.gather(lambda: bytes([me]) * size) == [bytes([0]) * size, bytes([1]) * size]

def count(name):
    for n in range(50):
        assert hosts.gather(lambda: (name, n, me)) == [(name, n, 0), (name, n, 1)]

beside = thread.submit(hosts.apart(lambda: count("beside")))
count("main")
beside.result()

# The second host begins only when the first has looked at its phase, while its thread waits.
lagging = hosts.apart(lambda: hosts.lead(lambda: 7))
if me == 0:
    beside = thread.submit(lagging)
    time.sleep(0.2)
    assert phases.current()[0] == "starting"
hosts.gather(int)
assert (beside if me == 0 else thread.submit(lagging)).result() == 7

module._store().wait_at_barrier("read", 60_000)
assert not module._store().key_value_dir_get_bytes("grpojax")
module._store().wait_at_barrier("seen", 60_000)

with pytest.raises(ZeroDivisionError if me else RunFailure, match="division"):
    thread.submit(hosts.apart(lambda: hosts.lead(int) if me == 0 else 1 / 0)).result()
assert hosts.gather(lambda: me) == [0, 1]

# In place of the second host's part, the store gets a value that is signed for another call.
if me == 1:
    value = pickle.dumps("wrong")
    signed = module._signature("grpojax/0/1/0", value) + value
    module._store().key_value_set_bytes(f"{next(module._MAIN_KEYS)}/1/0", signed)
else:
    with pytest.raises(RunFailure, match="no host of this run has signed"):
        hosts.gather(int)
"""


def test_two_threads_agree_side_by_side_on_values_of_any_size_and_on_a_failure():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    pair = [grpojax_command(address, n, program=["-c", AGREEING], env=ON_LOOPBACK) for n in (0, 1)]
    try:
        for process in pair:
            finish(process)
    finally:
        pair[1].kill()


def test_they_match_one_process(job):
    keys = {"train__epsilon": 1e-4, "data__validation": 2, "algorithm__kl_coef": 0.1}
    job.train("alone", train__mesh={"fsdp": 4}, **keys)
    words = "rollout.layout=separate", "data.validation=2", "algorithm.kl_coef=0.1"
    assert "2 copies of 2 × 1" in train_pair(job, "other", *words)
    train_pair(job, "sharded", "train.mesh.replica=1", *words[1:])
    # Each host's workers get weights of which half lie on the other host.
    train_pair(job, "published", "train.mesh={replica: 1, tensor: 2}", *words)
    for name in ("other", "sharded", "published"):
        assert_close(job.arrays(name), job.arrays("alone"), 1e-3)
        assert job.run(name).read(BEFORE) == job.run("alone").read(BEFORE) != {}
    assert sorted(path.name for path in (job.folder / "other/logs").glob("worker*")) == [
        "worker_0.log",
        "worker_1.log",
    ]


@pytest.mark.extra
def test_they_resume_exactly_with_workers(job):
    words = "rollout.layout=separate", "data.validation=2", "algorithm.kl_coef=0.1"
    train_pair(job, "other", *words)
    train_pair(job, "run", *words, "run.stop_after=2")
    train_pair(job, "run", *words)
    assert (job.difference(), job.broken_link()) == (None, None)


@pytest.mark.parametrize("how", [pytest.param("kill", marks=pytest.mark.extra), "terminate"])
def test_both_exit_when_one_is_stopped(job, how):
    pair = start_pair(job, "run", "train.steps=99999")
    try:
        while not job.run().read("status.json").get("step"):
            assert pair[0].poll() is None, pair[0].communicate()
            time.sleep(0.1)
        getattr(pair[1], how)()
        statuses = [process.wait(120) for process in pair]
    finally:
        for process in pair:
            process.kill()
    assert all(statuses)
    if how == "terminate":
        assert statuses == [143, 143]
        assert job.run().saved_steps() == [len(job.run().records("metrics.jsonl"))]


GAME = """
import time
from pathlib import Path

import grpojax

ended, steps = Path(__file__).with_name("ended"), 0

class Game(grpojax.Environment):
    def step(self, message):
        self.said = message["content"]
        return "more" if len(self.said) % 2 else None

    def reward(self):
        with ended.open("a") as file:
            file.write(".")
        return len(getattr(self, "said", ""))

async def agent(client, row):
    said = await client.chat([{"role": "user", "content": row["prompt"]}], max_tokens=8)
    said = await client.chat([{"role": "user", "content": "so " + said["content"]}], max_tokens=8)
    return len(said["content"])

def advantage(rewards):
    "Under `patient`, training goes on only when the next step's eight episodes have ended."
    global steps
    steps, deadline = steps + 1, time.monotonic() + 100
    while ended.with_name("patient").exists() and ended.stat().st_size < 8 * (steps + 1):
        assert time.monotonic() < deadline, "no episode was played beside training"
        time.sleep(0.05)
    return rewards - rewards.mean()
"""
ONE_THING_AT_A_TIME = """
from grpojax.training.build import rollout

settings = rollout.AgentSettings
rollout.AgentSettings = lambda **keys: settings(**keys | {"overlaps": False})
"""


@pytest.fixture
def game(models, tmp_path):
    """Give a job of episodes that overlap with training. A quarter of the tokens end a turn."""
    job = Job(models(eos_token_id=[0, *range(49, 64)]), tmp_path)
    (tmp_path / "game.py").write_text(GAME)
    job.edit(
        algorithm={"advantage": "game.py:advantage"},
        data={"max_prompt_tokens": 16},
        environment={"factory": "game.py:Game"},
        rewards=[],
        rollout={"layout": "separate", "max_staleness": 1, "max_new_tokens": 32},
        train={"microbatch_tokens": 128},
    )
    return job


@pytest.mark.parametrize("lost", [1, pytest.param(0, marks=pytest.mark.extra)])
def test_episodes_are_played_while_both_train_until_a_host_dies(game, lost):
    (game.folder / "patient").touch()
    pair = start_pair(game, "run", "train.steps=99999")
    try:
        while game.run().read("status.json").get("step", 0) < 2:
            assert pair[0].poll() is None, pair[0].communicate()
            time.sleep(0.1)
        pair[lost].kill()
        assert pair[1 - lost].wait(60)
    finally:
        for process in pair:
            process.kill()
    assert max(len(sample["messages"]) for sample in game.samples(2)) > 1


@pytest.mark.extra
@pytest.mark.parametrize("how", ["whole", "in slices", "an agent in slices"])
def test_overlapping_episodes_change_no_bit_and_resume_exactly(game, how):
    game.edit(data={"validation": 2}, train={"steps": 4})
    if how != "whole":
        game.edit(rollout={"slice_tokens": 6, "max_staleness": 3, "max_new_tokens": 18})
    if how == "an agent in slices":
        game.edit(environment={"factory": None, "agent": "game.py:agent"})
    train_pair(game, "run", "run.stop_after=2")
    pending = game.run().read("checkpoints/2/progress.json")["source"]["pending"]
    under_way = [e for group in pending for e in group["episodes"] if not e["finish_reason"]]
    assert bool(under_way) == (how != "whole")
    train_pair(game, "run")
    assert game.broken_link() is None
    (game.folder / "game.py").write_text(GAME + ONE_THING_AT_A_TIME)
    train_pair(game, "other")
    assert game.difference() is None


@pytest.mark.extra
def test_a_failure_in_training_ends_both_while_episodes_are_played(game):
    slow = GAME.replace("self.said = ", "time.sleep(999 * ended.exists()); self.said = ")
    slow = slow.replace('with ended.open("a")', 'with open("/dev/null", "a")')
    failing = "\ndef advantage(rewards):\n    ended.touch()\n    time.sleep(1)\n    1 / 0\n"
    (game.folder / "game.py").write_text(slow + failing)
    pair = start_pair(game, "run")
    try:
        assert [process.wait(120) for process in pair] == [1, 1]
    finally:
        for process in pair:
            process.kill()
    assert "ZeroDivisionError" in game.run().read("status.json")["message"]
