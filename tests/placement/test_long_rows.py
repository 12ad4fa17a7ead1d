"""What `auto` takes for a row that is too long for one GPU. Nothing here is compiled."""

import pytest

from benchmarks.models import MODELS
from grpojax import Refusal
from grpojax.config.loading import load, parse_overrides
from grpojax.models.families import read_spec
from grpojax.models.sharding import MeshShape
from grpojax.placement.frozen import FrozenSpec
from grpojax.placement.gpus import imagined
from grpojax.placement.hardware import Hardware, fit
from grpojax.runtime.hosts import Hosts


def machine(hosts=1):
    return Hardware(imagined("8xH100"), True, hosts=Hosts(0, hosts))


def planned(model, tokens, words="", hosts=1, earlier=None, frozen=()):
    keys = f"rollout.max_new_tokens={tokens - 512} rollout.tensor_parallel=2 {words}"
    config, spec = load("dapo_8gpu", parse_overrides(keys.split())), read_spec(MODELS[model])
    return fit(config, spec, 512, machine(hosts), earlier or {}, frozen=frozen)


def choice(plan):
    return plan.placement.mesh.context, plan.choose()[1]


@pytest.mark.parametrize(
    ("tokens", "words", "hosts", "wanted"),
    [
        (48_640, "", 1, (1, True)),
        (65_536, "", 1, (2, True)),
        (131_072, "", 1, (4, True)),
        (65_536, "train.mesh.context=1", 1, (1, "fully")),
        (65_536, "train.mesh.fsdp=8", 1, (1, "fully")),
        (81_920, "train.mesh.context=1", 1, (1, "offload")),
        (458_752, "", 1, (8, "fully")),
        (589_824, "", 2, (8, "fully")),
        (589_824, "train.rematerialize=true", 2, (16, True)),
    ],
)
def test_context_within_a_host_comes_first_and_across_hosts_last(tokens, words, hosts, wanted):
    plan = planned("Qwen/Qwen3-8B", tokens, f"{words} rollout.tensor_parallel=8", hosts)
    assert choice(plan) == wanted and plan.choose()[0] == tokens
    assert plan.placement.mesh.size == 8 * hosts


def test_offloaded_inputs_move_from_the_gpus_to_the_host():
    kept, moved = (
        planned("Qwen/Qwen3-8B", 65_536, f"train.mesh.context=2 train.rematerialize={how}")
        for how in ("fully", "offload")
    )
    kept, moved = kept.memory(*kept.choose()), moved.memory(*moved.choose())
    inputs = 36 * 32_768 * 4096 * 2
    assert (kept.activations - moved.activations, moved.host - kept.host) == (inputs, 8 * inputs)


def test_short_completions_fill_a_shared_row_as_they_would_as_many_rows():
    alone, shared = (planned("Qwen/Qwen3-4B", 4608, f"train.mesh.context={n}") for n in (1, 4))
    assert shared.choose()[0] == pytest.approx(4 * alone.choose()[0], rel=0.25)


def test_a_resume_keeps_the_context_unless_the_mesh_or_the_devices_change():
    first = planned("Qwen/Qwen3-8B", 65_536, "train.mesh.context=8")
    earlier = {"config": first.config.model_dump(), "devices": machine().describe()}
    again = planned("Qwen/Qwen3-8B", 65_536, earlier=earlier)
    assert (again.placement.mesh, again.choose()) == (MeshShape(context=8), first.choose())
    assert choice(planned("Qwen/Qwen3-8B", 65_536, "train.mesh.context=4", 1, earlier))[0] == 4
    assert choice(planned("Qwen/Qwen3-8B", 65_536, "", 2, earlier))[0] == 2


def test_auto_and_a_teacher_take_only_a_context_that_divides_the_heads():
    small = "Qwen/Qwen2.5-1.5B-Instruct"  # It has 12 heads.
    assert choice(planned(small, 786_432)) == (4, "fully")
    teacher = FrozenSpec("algorithm.teacher", read_spec(MODELS[small]), False, False)
    plan = planned("Qwen/Qwen3-8B", 8192, "train.mesh.context=8", frozen=[teacher])
    assert plan.frozen[teacher.key].mesh == MeshShape(fsdp=2, context=4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.mesh.context=8", r"context \(8\) must divide the 12 attention heads"),
        ("train.mesh={context: 4, tensor: 2}", r"context \(4\) must divide the 6 attention heads"),
        ("train.mesh={context: 3, fsdp: 2}", "power of two"),
        ("train.mesh.context=16", "1 × auto × 16 × 1 .* 8 devices"),
    ],
)
def test_a_context_that_cannot_be_is_refused(words, message):
    config = load("dapo_8gpu", parse_overrides([words]))
    with pytest.raises(Refusal, match=message):
        fit(config, read_spec(MODELS["Qwen/Qwen2.5-1.5B-Instruct"]), 512, machine(), {})


def test_a_mesh_that_is_too_narrow_is_told_what_would_fit():
    with pytest.raises(Refusal, match=r"train\.mesh\.fsdp=auto train\.mesh\.context=auto"):
        planned("Qwen/Qwen3-8B", 131_072, "train.mesh.fsdp=8")
