"""Bytes as the compiler and the plan count them. Nothing here is run."""

import json
from dataclasses import asdict

import pytest

from benchmarks.gpu_parts import SHAPES
from benchmarks.models import MODELS, stand_in
from grpojax import Refusal
from grpojax.cli.main import main
from grpojax.config.loading import RECIPES, load, parse_overrides
from grpojax.models.families import read_spec
from grpojax.models.ops.tiles import Kernel
from grpojax.models.sharding import MeshShape
from grpojax.placement.gpus import imagined
from grpojax.placement.hardware import Hardware, fit
from grpojax.runtime.hosts import Hosts
from tests import tiny
from tests.shapes import compiled_bytes, config_for, trace_update

pytestmark = pytest.mark.slow
SMOL, LARGE, OURO = (MODELS[name] for name in (tiny.SMOLLM, "Qwen/Qwen3-8B", "ByteDance/Ouro-1.4B"))
SMALL, MEDIUM = (MODELS[f"Qwen/Qwen2.5-{size}-Instruct"] for size in ("0.5B", "1.5B"))


@pytest.mark.parametrize(
    ("model", "mesh", "tokens", "rematerialize", "keys"),
    [
        (SMOL, (1, 1), 1024, False, {}),
        (SMOL, (1, 1), 1024, False, {"model__dtype": "bfloat16"}),
        (MEDIUM, (2, 2), 4096, False, {}),
        (LARGE, (8, 1), 8192, True, {}),
        (LARGE, (1, 1), 4096, True, {"model__lora": {}, "model__quantize": "nf4"}),
    ],
    ids=["135M", "135M in bfloat16", "1.5B", "8B", "8B nf4"],
)
def test_the_plan_is_within_a_quarter_of_the_compiler(model, mesh, tokens, rematerialize, keys):
    train = {
        "microbatch_tokens": tokens,
        "rematerialize": rematerialize,
        "mesh": {"fsdp": mesh[0], "tensor": mesh[1]},
    }
    config = config_for(train=train, **keys)
    memory_plan = fit(config, read_spec(model), 64, Hardware([], False, 8), {})
    planned = memory_plan.memory(tokens, rematerialize).trainer
    compiled, _ = compiled_bytes(trace_update(model, config, mesh, tokens, rematerialize))
    print(f"planned {planned / 1e9:.2f} GB, compiled {compiled / 1e9:.2f} GB")
    assert planned == pytest.approx(compiled, rel=0.25)
    assert mesh[0] < 8 or compiled < 40e9


@pytest.mark.parametrize("packed", [True, False])
def test_the_update_of_qwen3_8b_lowers_for_cuda_with_the_fused_kernel(packed):
    config = config_for(model__dtype="bfloat16")
    traced = trace_update(LARGE, config, (8, 1), 8192, kernel=Kernel(packed))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    # One call for each kind of tile: rematerializing does not repeat the forward ones.
    assert text.count("__cudnn$fmhaSoftmax(") == text.count("__cudnn$fmhaSoftmaxBackward(") == 6


def test_no_array_of_tokens_by_vocabulary_exists():
    _, temporary = compiled_bytes(
        trace_update(
            SMALL | {"hidden_size": 448, "intermediate_size": 1024}, config_for(), (1, 1), 16384
        )
    )
    print(f"temporaries {temporary / 1e9:.2f} GB")
    assert temporary < 16384 * 151936 * 4 / 4


def test_more_loops_cost_only_their_saved_layer_inputs():
    two, four = (
        compiled_bytes(trace_update(OURO, config_for(model__loops=k), (1, 1), 2048))[1]
        for k in (2, 4)
    )
    assert four - two < 1.25 * 2 * 24 * 2048 * 2048 * 4


RECIPE_HOSTS = {
    "quickstart": "1x16GB",
    "code_cpu": "1x16GB",
    "pictures_cpu": "1x16GB",
    "geometry3k_8gpu": "8x80GB",
    "code_8gpu": "8x80GB",
    "gsm8k_smollm2_cpu": "1x16GB",
    "calculator_sft": "1x16GB",
    "calculator_rl": "1x16GB",
    "calculator_agent": "1x16GB",
    "qwen3_5_agent_8gpu": "8x80GB",
    "qwen3_calculator_8gpu": "8x80GB",
    "qwen3_moe_lora_8gpu": "8x80GB",
    "gpt_oss_lora_8gpu": "8x80GB",
    "qwen3_moe_16gpu": "2x8x80GB",
    "distill_cpu": "1x16GB",
    "qwen3_distill_8gpu": "8x80GB",
    "qwen3_5_8gpu": "8x80GB",
    "gsm8k_qwen_gpu": "1x80GB",
    "gsm8k_lora_1gpu": "1x24GB",
    "gsm8k_overlap_2gpu": "2x40GB",
    "dapo_8gpu": "8x80GB",
    "qwen3_8b_ppo_nf4": "1x80GB",
    "ouro_recovery": "2x80GB",
    "ouro_rltt": "2x80GB",
}


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_each_recipe_fits_the_host_that_it_names_from_config_json_alone(recipe, tmp_path, capsys):
    config = load(recipe)
    named = {"model.name": config.model.name, "algorithm.teacher": config.algorithm.teacher}
    words = [
        f"{key}={stand_in(name if name in MODELS else tiny.SMOLLM, tmp_path)}"
        for key, name in named.items()
        if name
    ]
    assert main(["check", recipe, "--devices", RECIPE_HOSTS[recipe], *words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bytes_per_device"]["weights"] > 0


def test_a_run_that_cannot_fit_is_refused_with_settings_that_do():
    def plan(words="", trains=True):
        config = load(
            {"model": {"name": "m"}, "data": {"train": "d"}}, parse_overrides(words.split())
        )
        return fit(config, read_spec(LARGE), 512, Hardware(imagined("1x80GB"), True), {}, trains)

    with pytest.raises(Refusal, match="does not fit") as refusal:
        plan()
    remedies = str(refusal.value).splitlines()[1:]
    assert "  model.lora.rank=16" in remedies
    assert all(plan(words).fits() for words in remedies)
    assert plan("model.dtype=bfloat16 rollout.engine=jax", trains=False).fits()


@pytest.mark.parametrize("layout", ["inline", "resident"])
@pytest.mark.parametrize(("model", "wanted"), [(SMALL, True), (LARGE, False)], ids=["0.5B", "8B"])
def test_the_jax_engine_copies_its_layers_only_into_spare_memory(model, layout, wanted):
    config = config_for(
        model__dtype="bfloat16", model__lora={}, rollout={"engine": "jax", "layout": layout}
    )
    hardware = Hardware(imagined("1x48GB" if layout == "inline" else "1x80GB"), True)
    assert fit(config, read_spec(model), 512, hardware, {}).unstacks() == wanted


@pytest.mark.parametrize(
    ("shape", "limit", "deterministic", "peak"),
    [
        ("dense", 2048, False, 52_502_022_144),
        ("dense", 2048, True, 55_010_160_640),
        ("dense", 16_384, False, 60_904_136_960),
        ("experts", 2048, False, 49_688_312_576),
        ("qwen3.5", 2048, False, 65_819_045_120),
    ],
)
def test_the_plan_covers_the_peak_that_an_h100_reported(shape, limit, deterministic, peak):
    rollout = {"engine": "jax", "prompts_per_step": 16_384 // limit, "max_new_tokens": limit}
    tree = {"model": {"name": "-"}, "data": {"train": "-"}, "rollout": rollout | {"group_size": 8}}
    config = load(tree, {"run.deterministic": deterministic})
    plan = fit(
        config, read_spec(SHAPES[shape]), limit // 8, Hardware(imagined("1xH100"), False), {}
    )
    assert plan.choose() == (16_384 + limit // 8, False)
    assert 1 <= plan.memory(*plan.choose()).trainer / peak < 1.25


def planned(recipe, devices, words=""):
    config = load(recipe, parse_overrides(words.split()))
    spec = read_spec(MODELS[config.model.name])
    return fit(config, spec, 200, Hardware(imagined(devices), True), {})


def test_dapo_trains_and_samples_on_all_eight_gpus_and_its_state_stays_put():
    memory_plan = planned("dapo_8gpu", "8xH100")
    found = memory_plan.placement
    assert (found.layout, found.mesh.fsdp, found.sleeps, found.offloads) == (
        "resident",
        8,
        True,
        False,
    )
    assert [gpu for replica in found.replicas for gpu in replica] == list(found.trainer)
    # Weights and two moments in float32, of 8.19 billion parameters, over eight GPUs.
    state = 12 * 8.19e9 / 8 / found.trainer[0].bytes
    assert found.engine_share == pytest.approx(0.85 - state, abs=0.01)
    assert found.engine_share + state <= 0.85


def test_the_state_is_offloaded_only_if_the_engine_needs_its_room():
    words = "model.name=Qwen/Qwen3-4B rollout.max_new_tokens=4096"
    assert not planned("gsm8k_qwen_gpu", "4xH100", words).placement.offloads
    assert planned("gsm8k_qwen_gpu", "2x48GB", words).placement.offloads
    assert not planned(
        "gsm8k_qwen_gpu", "2x48GB", f"{words} rollout.offload=false"
    ).placement.offloads


def test_a_given_memory_share_holds_and_must_leave_room_for_the_state():
    assert planned("dapo_8gpu", "8xH100", "rollout.memory_share=0.6").placement.engine_share == 0.6
    fixed = planned("dapo_8gpu", "8xH100", "rollout.sleep=false").placement
    assert (fixed.trainer_share, fixed.engine_share, fixed.sleeps) == (0.5, 0.35, False)
    with pytest.raises(Refusal, match=r"beside the engine, needs 11\.4 GiB"):
        words = "rollout.memory_share=0.8 rollout.offload=false rollout.layout=resident"
        planned("dapo_8gpu", "8xH100", words)


def test_a_row_has_room_for_the_prompts_that_a_split_repeats():
    words = "rollout.prompts_per_step=2 rollout.max_new_tokens=64 train.minibatches=1"
    assert planned("dapo_8gpu", "8xH100", words).choose()[0] >= 200 + 4 * 64


def test_a_gpu_rematerializes_long_rows_before_it_takes_short_ones():
    tokens, rematerializes = planned(
        "gsm8k_qwen_gpu", "2x48GB", "model.name=Qwen/Qwen3-4B"
    ).choose()
    assert tokens >= 4096 and rematerializes


def check_32b(job, capsys, *words, status=0):
    sizes = {"num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 25600}
    (folder := job.folder / "32b").mkdir(exist_ok=True)
    model = LARGE | sizes | {"num_attention_heads": 64, "head_dim": 128}
    (folder / "config.json").write_text(json.dumps(model))
    keys = f"model.name={folder} model.dtype=auto rollout.engine=vllm train.mesh.fsdp=auto"
    keys += " rollout.max_new_tokens=16384 rollout.prompts_per_step=64"
    arguments = ["check", str(job.file), "--json", "--devices", "4x8xH100", *keys.split(), *words]
    assert main(arguments) == status
    out, err = capsys.readouterr()
    return out and json.loads(out), err


def test_tensor_parallelism_is_chosen_so_that_the_engines_cache_is_large_enough(job, capsys):
    facts, warnings = check_32b(job, capsys)
    assert (facts["hosts"], facts["trainer_gpus"], facts["tensor_parallel"]) == (4, 8, 2)
    # A GPU has 85% less 12 bytes for each of 32.8e9 / 32 parameters, half of the weights, and 2 GiB
    # of workspace. It holds half of 64 layers' 8 keys and values of 128, in two bytes each.
    size = 81_559 * 2**20
    room = int(85 - 100 * 12 * 32.8e9 / 32 / size) / 100 * size - 32.8e9 - 2 * 2**30
    wanted = room / ((16384 + 1024) * 64 * 8 * 2 * 128)
    assert facts["cache_sequences"] == int(wanted) and not warnings
    facts, warnings = check_32b(
        job, capsys, "rollout.tensor_parallel=1", "rollout.max_new_tokens=4096"
    )
    assert f"holds only {facts['cache_sequences']} sequences" in warnings


def test_a_plan_for_other_gpus_checks_rows_and_rewards_and_says_what_it_could_not(job, capsys):
    facts, _ = check_32b(job, capsys)
    assert facts["train_rows"] == 7
    assert "chat template" in " ".join(facts["not_checked"])
    assert (
        "missing"
        in check_32b(job, capsys, f"rewards=[{job.folder}/rewards.py:missing]", status=2)[1]
    )
    (job.folder / "rows.jsonl").write_text('{"prompt": "2 + 2?", "answer": "many"}')
    assert "line 1" in check_32b(job, capsys, "rewards=[gsm8k]", status=2)[1]


def test_each_host_gets_a_copy_of_the_weights_if_that_fits(job, capsys):
    config, spec = load("dapo_8gpu"), read_spec(LARGE)
    hardware = Hardware(imagined("8xH100"), True, hosts=Hosts(0, 4))
    assert fit(config, spec, 200, hardware, {}).placement.mesh == MeshShape(replica=4, fsdp=8)
    stated = load("dapo_8gpu", {"train.mesh.replica": 2})
    assert fit(stated, spec, 200, hardware, {}).placement.mesh == MeshShape(replica=2, fsdp=16)
    assert check_32b(job, capsys)[0]["mesh"] == asdict(MeshShape(fsdp=32))
    with pytest.raises(Refusal, match=r"is 3 × auto × 1 × 1 \(replica"):
        fit(load("dapo_8gpu", {"train.mesh.replica": 3}), spec, 200, hardware, {})


def test_a_frozen_base_stays_whole_if_that_fits():
    lora = "model.lora.rank=16"
    assert planned("dapo_8gpu", "8xH100", lora).architecture.whole_base
    assert not planned("dapo_8gpu", "8xA100-40GB", lora).architecture.whole_base
