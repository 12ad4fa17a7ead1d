"""A teacher: its signal against plain PyTorch, which teachers are refused, and resuming."""

import json
import shutil

import numpy as np
import pytest
import torch

from benchmarks.models import stand_in
from grpojax import Refusal
from grpojax.cli.main import main
from grpojax.config.loading import load
from grpojax.planning.plan import make_plan
from tests import naive, tiny
from tests.families import model_of
from tests.parts import make_algorithm, make_groups, state_of, train_on, with_gaps

pytestmark = pytest.mark.slow
RATE = 3e-3
LARGER = {"seed": 1, "hidden_size": 96, "num_hidden_layers": 3}


@pytest.fixture
def teacher(models):
    return models("qwen3", **LARGER)


@pytest.fixture
def student(job, teacher):
    job.edit(rewards=[], algorithm={"name": "distill", "teacher": str(teacher)})
    return job


@pytest.mark.parametrize(
    ("family", "of_teacher", "mesh", "keys"),
    [
        ("llama", "qwen3", (1, 1), {"name": "distill"}),
        ("qwen2", "granitemoe", (2, 2), {"name": "distill", "teacher_coef": 0.5}),
        ("llama", "qwen3", (1, 1), {"name": "gspo", "clip_low": 0.01, "clip_high": 0.01}),
        ("llama", "qwen3", (1, 1), {"name": "ppo", "teacher_coef": 0.3}),
    ],
    ids=["distill", "from experts on a mesh", "beside gspo", "beside ppo"],
)
def test_two_updates_match_plain_pytorch(models, teacher, family, of_teacher, mesh, keys):
    teacher = teacher if of_teacher == "qwen3" else model_of(models, of_teacher)
    passes = 1 if keys["name"] == "distill" and mesh == (1, 1) else 2
    algorithm = make_algorithm(
        models(family),
        mesh,
        algorithm=keys | {"teacher": str(teacher)},
        rollout__temperature=0.7,
        train={"learning_rate": RATE, "epsilon": 1e-3, "passes": passes},
    )
    reference = naive.Trainer(naive.load(models(family)), algorithm.config, naive.load(teacher))
    for groups in (make_groups(seed) for seed in (0, 1)):
        wanted = torch.cat([sample["teacher_kl"] for sample in reference.prepare(groups)]).mean()
        metrics = train_on(algorithm, groups, RATE)
        assert metrics["teacher_kl"] == pytest.approx(wanted.item(), abs=1e-4)
        assert metrics["loss"] == pytest.approx(reference.step(groups), abs=1e-4)
    tiny.assert_close(state_of(algorithm, "mu"), reference.state("exp_avg"), 1e-3)
    tiny.assert_close(state_of(algorithm, "params"), reference.state("params"), 1e-4)


def test_what_an_environment_wrote_is_read_by_the_teacher_and_not_trained(models, teacher):
    keys = {"name": "distill", "teacher": str(teacher)}
    algorithm = make_algorithm(models(), algorithm=keys, train__learning_rate=RATE)
    reference = naive.Trainer(naive.load(models()), algorithm.config, naive.load(teacher))
    groups = with_gaps(make_groups(), lambda at: at % 3 != 1)
    assert train_on(algorithm, groups, RATE)["loss"] == pytest.approx(reference.step(groups), 1e-4)


def test_groups_with_equal_rewards_still_learn_from_the_teacher(models, teacher):
    groups = make_groups(rewards=[[1.0] * 4] * 3)
    beside, alone = (
        make_algorithm(models(), algorithm={"name": name, "teacher": str(teacher)})
        for name in ("grpo", "distill")
    )
    assert beside.credit(groups).has_signal
    norms = [train_on(one, groups, RATE)["grad_norm"] for one in (beside, alone)]
    assert norms[0] == pytest.approx(norms[1]) and norms[0] > 0


@pytest.mark.parametrize("vocabulary", [48, 80])
def test_a_teacher_may_be_padded_otherwise(student, models, vocabulary):
    teacher = models("qwen3", vocab_size=vocabulary, seed=1)
    [first] = student.train(algorithm__teacher=teacher, train__steps=1).metrics
    pairs = [(s["prompt_ids"], s["completion_ids"]) for s in student.samples(1)]
    ids = np.concatenate([ids for _, ids in pairs])
    assert ids.max() >= 48  # The policy sampled its own padding.
    readable = [(prompt, np.minimum(own, vocabulary - 1).tolist()) for prompt, own in pairs]
    gaps = naive.logprobs(naive.load(models()), pairs)
    gaps -= naive.logprobs(naive.load(teacher), readable)
    assert first["teacher_kl"] == pytest.approx((gaps * (ids < vocabulary)).mean(), abs=1e-4)


def test_a_teacher_in_4_bits_is_close_to_itself_whole(student, teacher):
    whole, packed = (
        student.train(str(bits), algorithm__teacher_quantize=bits, train__steps=1).metrics[0]
        for bits in (None, "nf4")
    )
    assert 1e-4 < abs(whole["teacher_kl"] - packed["teacher_kl"]) < 0.2


def test_it_needs_no_reward_closes_in_on_the_teacher_and_stops_compiling(student, capsys):
    rows = [{"prompt": "7" * length} for length in range(1, 9)]
    keys = {"group_size": 1, "prompts_per_step": 16, "max_new_tokens": 24}
    result = student.train(
        data={"train": rows, "validation": [{"prompt": "7" * 150}]},
        rollout=keys,
        validation={"temperature": 1, "samples": 8, "max_new_tokens": 90},
        train={"steps": 20, "learning_rate": 3e-3, "microbatch_tokens": 320},
    )
    divergence = [record["teacher_kl"] for record in result.metrics]
    assert np.mean(divergence[-3:]) < 0.7 * np.mean(divergence[:3])
    assert [record["compiles"] for record in result.metrics[2:]] == [0] * 18
    assert not {"reward", "pass@1", "completions/invalid_ratio"} & result.metrics[0].keys()
    before, after = (record["validation/teacher_kl"] for record in result.validation)
    assert after < before
    assert student.run().read("proof.json")["useful_updates"] == 20
    said = capsys.readouterr()
    assert "Held-out teacher_kl" in said.out and "nothing to learn" not in said.err
    assert main(["report", str(student.folder / "run")]) == 0


def test_it_resumes_exactly_and_refuses_a_changed_teacher(student, teacher, models, tmp_path):
    student.train("other")
    student.train(run__stop_after=1)
    with pytest.raises(Refusal, match="the teacher's files"):
        student.train(algorithm__teacher=models("qwen3", **LARGER | {"seed": 2}))
    for key, value in (("teacher_coef", 2.0), ("teacher_quantize", "nf4")):
        with pytest.raises(Refusal, match=f"algorithm.{key}: "):
            student.train(**{f"algorithm__{key}": value})
    moved = shutil.copytree(teacher, tmp_path / "moved")
    student.train(algorithm__teacher=moved)
    assert (student.difference(), student.broken_link()) == (None, None)
    tiny.flip_a_bit(moved / "model.safetensors")
    assert "moved/model.safetensors differs" in student.broken_link()
    shutil.rmtree(moved)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    words = ["data.validation=2", "rewards=[arithmetic]"]
    assert main(["eval", str(tmp_path / "run"), *words]) == 0


def test_a_run_can_teach_and_then_be_deleted(job, models, tmp_path):
    for name, rate in (("teacher", 1e-2), ("another", 2e-2)):
        job.train(name, train__learning_rate=rate, model__lora={"rank": 2})
    job.edit(algorithm={"name": "distill", "teacher": str(tmp_path / "teacher")})
    with pytest.raises(Refusal, match="Move what is there now"):
        job.train("")
    [first] = job.train(run__stop_after=1).metrics
    pairs = [(s["prompt_ids"], s["completion_ids"]) for s in job.samples(1)]
    assert main(["export", str(tmp_path / "teacher"), str(tmp_path / "out")]) == 0
    own, taught = (naive.logprobs(naive.load(one), pairs) for one in (models(), tmp_path / "out"))
    assert first["teacher_kl"] == pytest.approx((own - taught).mean(), abs=1e-4)
    assert np.abs(own - taught).max() > 0.01
    with pytest.raises(Refusal, match="did not have the teacher"):
        job.train(algorithm__teacher=tmp_path / "another")
    shutil.rmtree(tmp_path / "teacher")
    assert (job.train().step, job.broken_link()) == (3, None)


def with_tokens(folder, change):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    change(tokenizer["model"]["vocab"])
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def ending_otherwise(folder):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_start|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").unlink()
    tiny.edit_config(folder, eos_token_id=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda f: with_tokens(f, lambda v: v.update(a=v["b"], b=v["a"])),
            "at 2 ids. The first is 14, which is 'a' to the policy and 'b' to the teacher",
        ),
        (lambda f: with_tokens(f, lambda v: v.update(Z=len(v))), "unused to the policy and 'Z'"),
        (ending_otherwise, "ends its turns with '<|im_start|>'"),
        (lambda f: (f / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda f: tiny.edit_config(f, model_type="gpt2"), "model_type 'gpt2' is not supported"),
    ],
)
def test_a_teacher_that_reads_otherwise_is_refused_before_its_weights_are_opened(
    student, teacher, tmp_path, change, message
):
    change(copy := shutil.copytree(teacher, tmp_path / "copy"))
    (copy / "model.safetensors").unlink()
    with pytest.raises(Refusal, match=r"^algorithm\.teacher: ") as refusal:
        student.train(algorithm__teacher=copy)
    assert message in str(refusal.value) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"teacher": None}, "distill needs algorithm.teacher"),
        ({"name": "sft"}, "sft samples nothing"),
        ({"overlong_buffer": 2}, "does not apply to distill"),
        ({"dynamic_sampling": True}, "dynamic_sampling compares rewards"),
        ({"name": "grpo"}, "rewards is empty"),
    ],
)
def test_settings_that_contradict_a_teacher_are_refused(student, keys, message):
    with pytest.raises(Refusal, match=message):
        student.train(algorithm=keys)


def test_the_memory_plan_holds_a_shard_of_the_teacher(tmp_path, capsys):
    def facts(*words, devices="8x80GB"):
        named = "model.name", "Qwen/Qwen3-1.7B", "algorithm.teacher", "Qwen/Qwen3-8B"
        models = [f"{named[n]}={stand_in(named[n + 1], tmp_path)}" for n in (0, 2)]
        status = main(
            ["check", "qwen3_distill_8gpu", "--json", "--devices", devices, *models, *words]
        )
        said = capsys.readouterr()
        return said.err if status else json.loads(said.out)

    taught, alone = facts(), facts("algorithm.name=grpo", "algorithm.teacher=null")
    more = taught["bytes_per_device"]["weights"] - alone["bytes_per_device"]["weights"]
    assert more == taught["of_those_weights"]["algorithm.teacher"]
    assert more == pytest.approx(2 * 8.19e9 / 8, rel=0.01)
    assert (
        facts("algorithm.teacher_quantize=nf4")["of_those_weights"]["algorithm.teacher"]
        < 0.4 * more
    )
    assert "  algorithm.teacher_quantize=nf4" in facts("model.lora.rank=8", devices="1x24GB")


def test_a_teacher_with_too_few_positions_is_refused(student, models):
    short = models("qwen3", max_position_embeddings=12)
    with pytest.raises(Refusal, match=r"algorithm\.teacher: the model has 12 positions"):
        student.train(algorithm__teacher=short)


HINTED = [
    {"prompt": f"{n} + {n}?", "extra": {"hint": "it is " * n + str(2 * n)}} for n in (1, 2, 3)
]


@pytest.fixture
def self_taught(job):
    (job.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, HINTED)))
    keys = {"name": "distill", "teacher": "self", "teacher_context": "extra.hint"}
    job.edit(rewards=[], algorithm=keys)
    return job


def test_two_updates_as_its_own_teacher_match_plain_pytorch_and_resume(self_taught, models):
    from safetensors.numpy import load_file
    from transformers import AutoTokenizer

    job = self_taught
    job.edit(
        data={"validation": "rows.jsonl"},
        train={"steps": 2, "learning_rate": RATE, "epsilon": 1e-3, "max_grad_norm": None},
    )
    result, model = job.train(), naive.load(models())
    tokenizer = AutoTokenizer.from_pretrained(models())
    optimizer = torch.optim.AdamW(model.parameters(), RATE, eps=1e-3, weight_decay=0)

    def own_and_taught(samples):
        for s in samples:
            [row] = (row for row in HINTED if row["prompt"] in s["prompt"])
            text = f"<|im_start|>u{row['prompt']}\n\n{row['extra']['hint']}<|im_end|>"
            prompts = map(tokenizer.encode, (s["prompt"], f"{text}<|im_start|>a"))
            yield torch.cat([naive.forward(model, p, s["completion_ids"])[0] for p in prompts])

    for step, metrics in enumerate(result.metrics, 1):
        own, taught = torch.cat(list(own_and_taught(job.samples(step))), 1)
        assert metrics["teacher_kl"] == pytest.approx((own - taught).mean().item(), abs=1e-4)
        optimizer.zero_grad()
        (own * (own - taught).detach()).mean().backward()
        optimizer.step()
    held_out = job.run().records("validation/step_000002.jsonl")
    for line in held_out:
        ids = torch.tensor([tokenizer.encode(line["prompt"])])
        greedy = model.generate(ids, max_new_tokens=8, do_sample=False, eos_token_id=[0, 2])
        line["completion_ids"] = greedy[0, ids.shape[1] :].tolist()
    own, taught = torch.cat(list(own_and_taught(held_out)), 1)
    wanted = pytest.approx((own - taught).mean().item(), abs=1e-4)
    assert result.validation[-1]["validation/teacher_kl"] == wanted
    assert main(["export", str(job.folder / "run"), str(job.folder / "out")]) == 0
    weights = {name: x.detach().numpy() for name, x in model.named_parameters()}
    tiny.assert_close(load_file(job.folder / "out" / "model.safetensors"), weights, 1e-4)

    job.train("other", run__stop_after=1)
    job.train("other")
    assert job.difference() is None


def test_its_own_teacher_has_no_weights_and_its_prompts_are_planned_for(self_taught):
    taught = make_plan(load(self_taught.file)).memory_plan
    plain = make_plan(load(self_taught.file, {"data.chat": False})).data
    assert (taught.frozen, taught.prompt_tokens) == ({}, 5 + len("3 + 3?\n\nit is it is it is 6"))
    assert plain.teachers_prompts[0][0].text == "it is 2\n\n1 + 1?"
    short = {"data.max_prompt_tokens": 26, "data.overlong": "drop"}
    assert len(make_plan(load(self_taught.file, short)).train) == 2


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"algorithm__teacher_context": "hint"}, "line 1: .*'hint' must be text, not None"),
        ({"algorithm__teacher_context": "extra"}, "line 1: .*'extra' must be text"),
        ({"data__max_prompt_tokens": 26}, "line 3, with its 'extra.hint': the prompt has 32"),
        ({"rollout__max_new_tokens": 2020}, "line 3, with its 'extra.hint': .* 2048 positions"),
        ({"algorithm__teacher_context": None}, "go together"),
        ({"algorithm__teacher_quantize": "nf4"}, "does not apply to `self`"),
    ],
)
def test_what_its_own_teacher_could_not_read_is_refused(self_taught, keys, cause):
    with pytest.raises(Refusal, match=cause):
        self_taught.train(**keys)
