import os
import sys

import pytest

from benchmarks.models import MODELS
from grpojax import Refusal
from grpojax.config.loading import load, parse_overrides
from grpojax.models.families import read_spec
from grpojax.placement import gpus, process
from grpojax.placement.hardware import Hardware, fit
from grpojax.placement.layouts import placements

HOST = [gpus.Gpu(f"GPU-{name}", "H100", 80 * 2**30) for name in ("aa1", "ab2", "c3")]


def config_of(words):
    return load({"model": {"name": "m"}, "data": {"train": "d"}}, parse_overrides(words.split()))


def placed(count, words="", has_vllm=True, fits=lambda _: True, **options):
    host = gpus.imagined(f"{count}x80GB") if count else []
    found = next(filter(fits, placements(config_of(words), host, has_vllm, **options)))
    parts = ("".join(gpu.id for gpu in part) or "cpu" for part in (found.trainer, *found.replicas))
    return f"{found.engine} {found.layout} {found.mesh.fsdp}x{found.mesh.tensor} {' '.join(parts)}"


@pytest.mark.parametrize(
    ("count", "words", "wanted"),
    [
        (0, "", "jax inline 1x1 cpu"),
        (0, "rollout.engine=vllm rollout.devices=2", "vllm separate 1x1 cpu cpu cpu"),
        (1, "", "vllm resident 1x1 0 0"),
        (1, "rollout.engine=jax", "jax inline 1x1 0"),
        (2, "rollout.max_staleness=3 rollout.slice_tokens=auto", "vllm resident 2x1 01 0 1"),
        (1, "rollout.max_staleness=4", "vllm resident 1x1 0 0"),
        (2, "rollout.layout=resident rollout.max_staleness=1", "vllm resident 2x1 01 0 1"),
        (2, "", "vllm resident 2x1 01 0 1"),
        (2, "rollout.max_staleness=1", "vllm separate 1x1 0 1"),
        (2, "rollout.offload=true", "vllm resident 2x1 01 0 1"),
        (2, "rollout.tensor_parallel=2", "vllm resident 2x1 01 01"),
        (2, "rollout.engine=jax rollout.max_staleness=1", "jax separate 1x1 0 1"),
        (4, "rollout.layout=separate", "vllm separate 2x1 01 2 3"),
        (4, "rollout.devices=[0]", "vllm separate 3x1 123 0"),
        (4, "rollout.layout=resident train.mesh.tensor=2", "vllm resident 2x2 0123 0 1 2 3"),
        (8, "", "vllm resident 8x1 01234567 0 1 2 3 4 5 6 7"),
        (8, "train.mesh.fsdp=8", "vllm resident 8x1 01234567 0 1 2 3 4 5 6 7"),
        (8, "rollout.max_staleness=1", "vllm separate 4x1 0123 4 5 6 7"),
        (8, "rollout.tensor_parallel=2", "vllm resident 8x1 01234567 01 23 45 67"),
        (8, "rollout.devices=2 train.mesh.tensor=2", "vllm separate 3x2 012345 6 7"),
        (8, "train.mesh.fsdp=2", "vllm separate 2x1 01 2 3 4 5 6 7"),
    ],
)
def test_placements(count, words, wanted):
    assert placed(count, words) == wanted


def test_auto_gives_the_trainer_more_until_it_fits():
    stale = "rollout.max_staleness=1"
    assert (
        placed(8, stale, fits=lambda found: found.mesh.fsdp >= 6) == "vllm separate 6x1 012345 6 7"
    )
    assert placed(4, fits=lambda found: found.layout != "resident") == "vllm separate 2x1 01 2 3"
    assert placed(4, has_vllm=False) == "jax inline 4x1 0123"
    assert placed(4, hosts=2) == "vllm resident 8x1 0123 0 1 2 3"


@pytest.mark.parametrize(
    ("count", "words", "message"),
    [
        (1, "rollout.layout=separate", "leaves the trainer none"),
        (1, "rollout.tensor_parallel=2", "1 are visible"),
        (2, "rollout.layout=inline rollout.engine=vllm", "JAX engine only"),
        (2, "rollout.layout=inline rollout.devices=1", "no devices of its own"),
        (2, "rollout.layout=separate rollout.offload=true", "needs rollout.layout: resident"),
        (2, "rollout.engine=jax rollout.offload=true", "needs vLLM"),
        (2, "rollout.layout=separate rollout.sleep=true", "sleep needs rollout.layout: resident"),
        (1, "rollout.sleep=false rollout.offload=true", "leave rollout.sleep on"),
        (4, "rollout.devices=5", "4 are visible"),
        (4, "rollout.devices=[1,1]", "named once"),
        (4, "rollout.devices=3 rollout.tensor_parallel=2", "no multiple"),
        (8, "train.mesh.fsdp=16", "does not match"),
        (0, "train.mesh.tensor=2", "does not match"),
    ],
)
def test_impossible_requests(count, words, message):
    with pytest.raises(Refusal, match=message):
        placed(count, words)


def test_vllm_must_be_there_if_it_is_asked_for():
    with pytest.raises(Refusal, match="not installed"):
        placed(2, "rollout.engine=vllm", has_vllm=False)


@pytest.mark.parametrize(
    ("setting", "wanted"),
    [(None, [0, 1, 2]), ("2, 0", [2, 0]), ("GPU-ab,GPU-c3", [1, 2]), ("1,-1,0", [1]), ("", [])],
)
def test_cuda_visible_devices(setting, wanted):
    assert gpus.visible(HOST, setting) == [HOST[number] for number in wanted]


@pytest.mark.parametrize("setting", ["3", "GPU-a", "0,0", "MIG-aa1"])
def test_an_entry_that_names_no_single_gpu_is_refused(setting):
    with pytest.raises(Refusal, match="CUDA_VISIBLE_DEVICES"):
        gpus.visible(HOST, setting)


def test_a_worker_gets_its_own_gpus_by_their_place_on_the_bus(monkeypatch):
    monkeypatch.setattr(gpus, "installed", lambda: HOST)
    monkeypatch.setenv("PYTHONPATH", "/the/trainers/packages")
    config = config_of("rollout.python=python run.deterministic=true")
    placement = placements(config, [HOST[2], HOST[1]], True)[0]
    environment = process.worker_environment(config, placement, 1)
    assert (environment["CUDA_VISIBLE_DEVICES"], environment["VLLM_BATCH_INVARIANT"]) == ("1", "1")
    assert "PYTHONPATH" not in environment


@pytest.mark.parametrize(("dtype", "products"), [("float32", "ieee"), ("bfloat16", None)])
def test_a_worker_multiplies_float32_in_full_and_finds_its_own_programs(
    monkeypatch, dtype, products
):
    monkeypatch.setattr(gpus, "installed", lambda: HOST)
    monkeypatch.setenv("PATH", "/first")
    config = config_of(f"model.dtype={dtype} rollout.python={sys.executable}")
    environment = process.worker_environment(config, placements(config, HOST, True)[0], 0)
    assert environment.get("TRITON_F32_DEFAULT") == products
    assert environment["PATH"] == f"/first:{os.path.dirname(sys.executable)}"


def test_gpus_that_jax_cannot_use_give_a_loud_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho 'GPU-aa1, NVIDIA H100 80GB HBM3, 81559'\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(process, "_GIVEN_GPUS", None)
    assert process.usable_gpus() == []
    assert "HAS 1 GPUS, BUT JAX SEES NONE" in caplog.text


def test_gpus_are_known_by_the_drivers_names():
    names = "H100 80GB HBM3", "A100-SXM4-80GB", "A100 80GB PCIe", "A100-PCIE-40GB", "A10G"
    kinds = [gpus.Gpu("0", f"NVIDIA {name}", 1).kind for name in names]
    assert kinds == [*map(gpus.KINDS.get, ("H100", "A100", "A100", "A100-40GB")), None]
    assert gpus.imagined("8xh100")[7].kind == gpus.KINDS["H100"]
    with pytest.raises(Refusal, match="8xH100"):
        gpus.imagined("8xH1000")


USERS = {"XLA_CLIENT_MEM_FRACTION": "0.6", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("", {"MEM_FRACTION": "0.85", "ALLOCATOR": "cuda_async", "PREALLOCATE": "false"}),
        (
            "rollout.sleep=false",
            {"MEM_FRACTION": "0.5", "ALLOCATOR": "default", "PREALLOCATE": "true"},
        ),
    ],
)
def test_beside_an_engine_the_memory_variables_are_ours(monkeypatch, caplog, words, wanted):
    monkeypatch.setattr(process, "_GIVEN_MEMORY", USERS)
    found = process.memory_settings(placements(config_of(words), HOST, True)[0])
    assert found == {f"XLA_PYTHON_CLIENT_{name}": value for name, value in wanted.items()}
    assert "Ignoring XLA_CLIENT_MEM_FRACTION" in caplog.text


def test_a_trainer_alone_plans_for_the_users_share(monkeypatch):
    monkeypatch.setattr(process, "_GIVEN_MEMORY", USERS)
    hardware = Hardware(HOST[:1], False, memory_share=process.users_memory_share())
    memory_plan = fit(config_of(""), read_spec(MODELS["Qwen/Qwen3-0.6B"]), 100, hardware, {})
    assert memory_plan.trainer_room() == 0.6 * 80 * 2**30
    assert process.memory_settings(memory_plan.placement) == {
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.6",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    monkeypatch.setattr(process, "_GIVEN_MEMORY", {"XLA_CLIENT_MEM_FRACTION": "90%"})
    with pytest.raises(Refusal, match="XLA_CLIENT_MEM_FRACTION is '90%'"):
        process.users_memory_share()
