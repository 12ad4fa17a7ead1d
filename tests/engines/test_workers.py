"""The publication transaction and supervision, over the real protocol and real processes."""

import os
import signal
import time
from dataclasses import replace

import numpy as np
import pytest

from grpojax.engines.engine import Request, SamplingSettings
from grpojax.engines.jax.engine import JaxEngine
from grpojax.engines.publisher import Publisher, engine_architecture
from grpojax.engines.workers import Launch, WorkerEngine
from grpojax.errors import RunFailure
from grpojax.models import unloading
from grpojax.models.loading import load
from grpojax.models.sharding import MeshShape
from grpojax.worker import segment
from grpojax.worker.process import WorkerError
from tests.conftest import ROOT
from tests.engines.test_jax_engine import numbered, sample
from tests.parts import open_model
from tests.tiny import is_alive, mesh_of

pytestmark = pytest.mark.slow
ASK = (
    numbered([Request(np.array([4, 5, 6]), (1, 2)), Request(np.array([7]), (3, 4))]),
    SamplingSettings(8, 3, 2, 2),
)


@pytest.fixture
def start(models, tmp_path):
    engines = []

    def start(timeout=300, restarts=1, replicas=1, step_seconds=0, is_real=False, **keys):
        _, architecture, weights = open_model(models(), **keys)
        backend, settings = "tests.scripted_engine:ScriptedBackend", {"step_seconds": step_seconds}
        if is_real:
            backend, held = (
                "grpojax.engines.jax.backend:JaxBackend",
                engine_architecture(architecture),
            )
            settings = {"architecture": held, "stop_ids": [0], "tensor_parallel": 1}
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        launches = [Launch(backend, settings, environment, tmp_path / "log")] * replicas
        engines.append(engine := WorkerEngine(launches, Publisher(architecture), timeout, restarts))
        engine.publish(params := load(architecture, weights, MeshShape().build()), 0)
        return engine, params, JaxEngine(architecture, MeshShape().build(), [0])

    yield start
    for engine in engines:
        engine.close()


def flat(ended):
    return [x for _, one in sorted(ended.items()) for x in (*one.ids, *one.logprobs)]


def sampled(engine):
    """Also hold that each completion is shown once, apart from the whole answer."""
    with engine.open(ASK[1], previews=True) as exchange:
        whole = exchange(ASK[0])
    assert len(whole) == 4 and flat(exchange.preview()) == flat(whole) and not exchange.preview()
    return np.array(flat(whole))


def test_a_bad_publication_blocks_generation_until_a_good_one(start):
    engine, _, _ = start()
    [worker] = engine.workers
    good = engine.publisher.latest["full"].manifest
    before = sampled(engine)
    (name, dtype, shape, checksum), *rest = good["tensors"]

    def call(method, **arguments):
        engine._call("end_exchange")  # It takes any answer that is due.
        worker.send(method, 60, **arguments)
        return worker.receive(60)

    def assert_blocked_until_mended():
        with pytest.raises(WorkerError, match="blocked"):
            call("exchange", add=[], release=[], until="all")
        call("commit", manifest=good)
        np.testing.assert_array_equal(sampled(engine), before)

    call("begin", kind="full")
    assert_blocked_until_mended()
    for fault, tensors in {
        "missing": rest,
        "unknown": [*good["tensors"], ("extra", dtype, shape, 0)],
        "repeated": [*good["tensors"], rest[0]],
        "misshapen": [(name, dtype, (*shape, 1), checksum), *rest],
    }.items():
        with pytest.raises(WorkerError, match=fault):
            call("commit", manifest=good | {"tensors": tensors})
        assert_blocked_until_mended()
    words = segment.views(segment.attach(good["path"]))[name]
    words[-1, -1] ^= 1
    with pytest.raises(WorkerError, match="cut off or damaged"):
        call("commit", manifest=good)
    words[-1, -1] ^= 1
    assert_blocked_until_mended()

    for wrong in ("version", "epoch"):
        setattr(engine, wrong, getattr(engine, wrong) + 1)
        with pytest.raises(RunFailure, match="sampled from policy version 0 in epoch 1"):
            sample(engine, *ASK)
        setattr(engine, wrong, getattr(engine, wrong) - 1)


def test_only_adapters_travel_and_a_hundred_publications_do_not_drift(start):
    keys = {"model__lora": {"rank": 4, "alpha": 12}, "model__quantize": "nf4"}
    engine, params, inline = start(is_real=True, **keys)
    base, before = engine.publisher.latest["full"], sampled(engine)
    for version in range(1, 101):
        moved = {
            name: array + 0.0003 * version for name, array in params.items() if "lora_B" in name
        }
        engine.publish(params | moved, version)
    inline.publish(params | moved, 100)
    np.testing.assert_allclose(sampled(engine), sampled(inline), atol=1e-4)
    assert engine.publisher.latest["full"] is base
    assert engine._counters[0].tensors["count"].item() > 0  # It shows its progress.
    assert engine.publisher.latest["adapter"].manifest["version"] == 100
    engine.publish(params, 101)
    np.testing.assert_array_equal(sampled(engine), before)


def test_a_dead_hung_or_sleeping_engine_comes_back_with_the_latest_weights(start):
    engine, params, _ = start()
    first = sampled(engine)
    engine.sleep()
    engine.publish({name: array * 1.1 for name, array in params.items()}, 1)
    engine.wake()
    wanted = sampled(engine)
    assert not np.array_equal(wanted, first)
    for epoch, number in ((2, signal.SIGKILL), (3, signal.SIGSTOP)):
        [pid], engine._timeout = engine.pids(), 3
        os.kill(pid, number)
        np.testing.assert_array_equal(sampled(engine), wanted)
        assert (engine.epoch, engine.version, is_alive(pid)) == (epoch, 1, False)


def test_a_request_may_outlast_the_timeout_while_tokens_come(start):
    engine, _, _ = start(restarts=0, step_seconds=0.5)
    engine._timeout, began = 2, time.monotonic()
    assert len(sample(engine, *ASK)) == 2 and time.monotonic() - began > 2


def test_replicas_sample_and_show_what_ends_while_the_trainer_is_away(start):
    engine, _, _ = start(replicas=2)
    with engine.open(ASK[1], previews=True) as exchange:
        os.kill(pid := engine.pids()[0], signal.SIGSTOP)
        assert exchange(ASK[0], until="sent") == {}
        os.kill(pid, signal.SIGCONT)
        shown, deadline = {}, time.monotonic() + 60
        while len(shown) < 4 and time.monotonic() < deadline:
            time.sleep(0.01)
            shown |= exchange.preview()
        assert flat(exchange()) == flat(shown) and not exchange()
    assert [one.ids[0] for one in shown.values()] == [1] * 4  # Each replica had one request.
    assert engine.epoch == 1 and engine.slots == sum(len(one.ids) for one in shown.values())
    with engine.open(ASK[1]) as exchange:
        exchange(ASK[0][:1], until="sent")
        assert sorted(exchange(ASK[0][1:])) == [0, 1, 2, 3]  # Further orders lose none.


@pytest.mark.parametrize(("until", "requests_seen"), [("all", [3, 3]), ("any", [1, 2])])
def test_a_restart_replays_every_order_or_after_any_sends_what_is_open(start, until, requests_seen):
    engine, _, _ = start()
    kept, later = [replace(one, keeps_cache=True) for one in ASK[0]], ASK[0][0]
    with engine.open(ASK[1]) as exchange:
        ended = exchange(kept, until=until)
        while len(ended) < 4:
            ended |= exchange(until=until)
        exchange([replace(later, numbers=(4, 5))], release=[0, 1], until="sent")
        os.kill(engine.pids()[0], signal.SIGKILL)
        ended = exchange()
    assert (sorted(ended), engine.epoch) == ([4, 5], 2)
    assert [ended[number].ids[0] for number in (4, 5)] == requests_seen


def test_restarts_are_bounded_and_end_with_the_last_log_lines(start):
    engine, _, _ = start(restarts=0)
    os.kill(engine.pids()[0], signal.SIGKILL)
    with pytest.raises(RunFailure, match=r"(?s)The engine died.*status -9"):
        sample(engine, *ASK)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_checksums_and_fingerprints_do_not_depend_on_the_sharding(models, dtype):
    _, architecture, weights = open_model(models())
    one, eight = (
        {
            name: array.astype(dtype)
            for name, array in load(architecture, weights, mesh_of(*mesh)).items()
        }
        for mesh in ((1, 1), (4, 2))
    )
    assert unloading.tree_checksums(one) == unloading.tree_checksums(eight)
    assert unloading.fingerprints(architecture, one) == unloading.fingerprints(architecture, eight)


def test_the_probes_find_a_single_changed_value(models):
    _, architecture, weights = open_model(models(), model__dtype="bfloat16")
    publisher, params = Publisher(architecture), load(architecture, weights, MeshShape().build())
    publisher.write("full", params, 0)
    publisher.write(
        "full", params | {"lm_head.weight": params["lm_head.weight"].at[40, 7].add(1)}, 1
    )
    assert (40, 7) in publisher.latest["full"].manifest["probes"]["lm_head.weight"]
    publisher.close()
