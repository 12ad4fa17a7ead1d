"""The built wheel, on a newer Python and with the newest libraries that it allows."""

import json
import subprocess

import pytest

from benchmarks.models import stand_in
from grpojax.config.loading import RECIPES, load
from grpojax.placement.hlo import Program, size_of
from tests import pictures
from tests.pictures import seeing  # noqa: F401
from tests.tiny import users_environment

pytestmark = pytest.mark.slow
GIB = 2**30


@pytest.fixture
def run(installed, tmp_path):
    """Run a program of that environment as a user would: away from the source, with no settings."""

    def run(program, *words, status=0):
        done = subprocess.run(
            [installed / program, *map(str, words)],
            cwd=tmp_path,
            env=users_environment(tmp_path / "cache"),
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        assert "UserWarning" not in done.stderr
        return done.stderr if status else done.stdout

    return run


def test_it_trains_resumes_exactly_and_reports(run, job):
    run("grpojax", "train", job.file, "run.dir=other")
    run("grpojax", "train", job.file, "run.stop_after=2")
    assert "Resuming after step 2" in run("grpojax", "train", job.file)
    assert "Identical" in run("grpojax", "compare", "run", "other")
    run("grpojax", "report", "run")
    run("grpojax", "export", "run", "exported")
    versions = job.run().manifest()["versions"]
    assert tuple(map(int, versions["python"].split(".")[:2])) >= (3, 12)
    assert tuple(map(int, versions["jax"].split(".")[:2])) >= (0, 11)


@pytest.mark.parametrize("family", ["idefics3", pytest.param("qwen3_vl", marks=pytest.mark.extra)])
def test_it_trains_on_images_without_torch(run, seeing, tmp_path, family):  # noqa: F811
    run("python", "-c", "import importlib.util as u; assert not u.find_spec('torch')")
    job = pictures.make_job(seeing(family), tmp_path)
    run("grpojax", "train", job.file, "train.steps=1")
    assert any(line.get("thumbnails") for line in job.samples(1))


def model_of(recipe, folder):
    config = load(recipe)
    named = {"model.name": config.model.name, "algorithm.teacher": config.algorithm.teacher}
    return [f"{key}={stand_in(name, folder)}" for key, name in named.items() if name]


COMPILED = {
    ("code_8gpu", "8xH100"): (58.1, 42.5),
    ("dapo_8gpu", "8xH100"): (61.5, 42.5),
    ("dapo_8gpu", "4x8xH100"): (61.5, 42.5),  # A replica's program has one host's devices.
    ("gsm8k_lora_1gpu", "1xH100"): (12.9, 0),
    ("gsm8k_lora_1gpu", "1xL4"): (13.0, 0),
    ("gsm8k_overlap_2gpu", "2xH100"): (47.1, 0),
    ("gsm8k_qwen_gpu", "1xH100"): (47.1, 0),
    ("ouro_recovery", "2xH100"): (63.5, 56.0),
    ("ouro_rltt", "2xH100"): (63.5, 28.2),
    ("qwen3_8b_ppo_nf4", "1xH100"): (58.4, 0),
    ("qwen3_calculator_8gpu", "8xH100"): (49.4, 42.4),
    ("qwen3_moe_lora_8gpu", "8xH100"): (53.5, 112.2),
    ("gpt_oss_lora_8gpu", "8xH100"): (43.0, 74.8),
    ("qwen3_moe_16gpu", "2x8xH100"): (56.3, 169.0),
    ("qwen3_distill_8gpu", "8xH100"): (29.3, 9.7),
    ("qwen3_5_8gpu", "8xH100"): (53.0, 44.5),
    ("geometry3k_8gpu", "8xH100"): (56.5, 44.5),
    ("qwen3_5_agent_8gpu", "8xH100"): (54.7, 44.5),
}
"""The most GiB that a device may hold, and exchange for one micro-batch."""


def test_every_gpu_recipe_is_compiled_for_h100s():
    on_cpus = {
        "quickstart",
        "code_cpu",
        "pictures_cpu",
        "gsm8k_smollm2_cpu",
        "calculator_sft",
        "calculator_rl",
        "calculator_agent",
        "distill_cpu",
    }
    compiled = {recipe for recipe, devices in COMPILED if devices.endswith("H100")}
    assert compiled == {path.stem for path in RECIPES.glob("*.yaml")} - on_cpus


ALWAYS = {"dapo_8gpu", "qwen3_moe_lora_8gpu"}


@pytest.mark.parametrize(
    ("recipe", "devices"),
    [
        pytest.param(
            *case, marks=[pytest.mark.extra] * (case[0] not in ALWAYS or case[1][:3] == "4x8")
        )
        for case in COMPILED
    ],
)
def test_a_recipe_compiles_and_fits_as_planned(run, tmp_path, recipe, devices):
    words = "check", recipe, "--devices", devices, "--compile", "--json"
    facts = json.loads(run("grpojax", *words, *model_of(recipe, tmp_path)))
    compiled, planned = facts["compiled"], facts["bytes_per_device"]
    found = compiled["bytes_per_device"] / GIB, compiled["collective_bytes"] / GIB
    planned = sum(planned.values()) - planned["engine"]
    print(f"rows of {facts['microbatch_tokens']}, planned {planned / GIB:.1f}, compiled {found}")
    assert facts["layout"] == ("separate" if "overlap" in recipe else "resident")
    for figure, ceiling in zip(found, COMPILED[recipe, devices], strict=True):
        assert round(figure, 1) <= ceiling
    programs, verdict = compiled["programs"], facts["verdict"]
    assert max(programs, key=programs.get) == "gradient" and {"adam", "publication"} < {*programs}
    assert verdict["peak_bytes"] == compiled["bytes_per_device"] and verdict["left_bytes"] > 0
    assert 0.85 < compiled["bytes_per_device"] / planned < 1.03


@pytest.mark.extra
@pytest.mark.parametrize(
    ("model", "devices", "tokens", "wanted"),
    [
        ("Qwen/Qwen3-32B", "2x8xH100", 65_536, (8, "partly")),
        ("Qwen/Qwen3-8B", "8xH100", 131_072, (4, "partly")),
        ("Qwen/Qwen3-32B", "2x8xH100", 196_608, (8, "offload")),
    ],
)
def test_long_rows_compile_and_fit_by_auto_alone(run, tmp_path, model, devices, tokens, wanted):
    file = stand_in(model, tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_position_embeddings": tokens}))
    words = f"model.name={file.parent}", f"rollout.max_new_tokens={tokens - 512}", "--compile"
    facts = json.loads(run("grpojax", "check", "dapo_8gpu", "--json", "--devices", devices, *words))
    assert (facts["mesh"]["context"], facts["rematerialize"]) == wanted
    assert facts["microbatch_tokens"] == tokens and facts["verdict"]["left_bytes"] > 0
    planned = sum(facts["bytes_per_device"].values()) - facts["bytes_per_device"]["engine"]
    print(f"planned {planned / GIB:.1f}, compiled {facts['verdict']['peak_bytes'] / GIB:.1f}")
    assert 0.8 < facts["compiled"]["bytes_per_device"] / planned < 1.03


PLAN = """
import json, sys
from grpojax.config.loading import load, parse_overrides
from grpojax.runtime.hosts import Hosts
from grpojax.placement import calls
from grpojax.placement import compiling
from grpojax.placement import gpus
from grpojax.placement import hardware
from grpojax.planning import model_files
recipe, devices, *words = sys.argv[1:]
config, _, spec = model_files.read_model(load(recipe, parse_overrides(words)))
hosts, each = gpus.imagined_hosts(devices)
plan = hardware.fit(config, spec, 200, hardware.Hardware(each, True, hosts=Hosts(0, hosts)), {})
"""
PRINT_PROGRAM = PLAN + "print(compiling.compile_gradient(plan).text)"
PRINT_FETCHING = f"""{PLAN}
assert plan.placement.mesh.fsdp == 8 * hosts
compiled = compiling.compile_calls(plan, calls.fetching(plan, compiling.whole_mesh(plan)))
print(json.dumps(compiling.program_bytes(compiled)))
"""


@pytest.mark.parametrize(
    ("recipe", "devices", "model"),
    [
        ("qwen3_moe_16gpu", "2x8xH100", "Qwen/Qwen3-30B-A3B"),
        ("qwen3_calculator_8gpu", "4x8xH100", "Qwen/Qwen3-32B"),
    ],
)
def test_weights_that_span_hosts_are_fetched_in_4_gib(run, tmp_path, recipe, devices, model):
    words = recipe, devices, f"model.name={stand_in(model, tmp_path)}"
    programs = json.loads(run("python", "-c", PRINT_FETCHING, *words))
    print({name: round(size / GIB, 2) for name, size in programs.items()})
    assert programs.keys() == {"checksums", "fingerprints", "publication"}
    assert max(programs.values()) <= 4 * GIB


@pytest.mark.parametrize(
    ("deterministic", "kernel"),
    [("false", "__cudnn$fmhaSoftmaxBackward"), ("true", "attention_d_kv")],
)
def test_dapo_exchanges_and_sorts_only_what_it_must(run, tmp_path, deterministic, kernel):
    words = (
        "dapo_8gpu",
        "8xH100",
        *model_of("dapo_8gpu", tmp_path),
        f"run.deterministic={deterministic}",
    )
    program = Program(run("python", "-c", PRINT_PROGRAM, *words))
    instructions = list(program.instructions())
    collectives = [found for found in instructions if found.is_collective]
    assert kernel in program.text

    # The head's chunks are the only loop outside the layers whose length depends on the data.
    assert any(found.loops == (None,) and "151936" in found.result for found in instructions)
    assert {found.loops for found in collectives} == {(), (36,)}
    of_head = [found.operation for found in collectives if "151936" in found.result]
    assert sorted(of_head) == ["all-gather-start", "reduce-scatter-start"]
    gathered = [found.result for found in collectives if found.operation.startswith("all-gather")]
    assert not [shape for shape in gathered if "s32" in shape or "u32" in shape]
    for found in instructions:
        if found.operation in ("sort", "scatter"):
            assert "f" not in found.result, found  # Token ids or blocks' numbers, and no values.
            if found.loops:  # Our kernel for attention orders a row's blocks.
                assert (deterministic, found.operation) == ("true", "sort"), found
                assert size_of(found.result) < 2**18, found


def test_compiling_needs_a_known_gpu(run, tmp_path):
    words = "check", "dapo_8gpu", "--compile", *model_of("dapo_8gpu", tmp_path)
    assert "as in --devices 8xH100" in run("grpojax", *words, "--devices", "8x80GB", status=2)
