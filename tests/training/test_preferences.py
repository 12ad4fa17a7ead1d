"""`dpo` and `reward_model`. Expected losses, updates and scores come from TRL and transformers."""

import json
import math
import shutil

import numpy as np
import pytest

from grpojax import Refusal
from grpojax.cli.main import main
from grpojax.config.loading import load
from grpojax.planning.plan import make_plan
from grpojax.training.metric_check import metric_names
from tests import tiny
from tests.families import model_of
from tests.models.test_qwen3_5 import save_with_a_tower

slow = pytest.mark.slow
RATE, EPSILON = 3e-3, 1e-3


def user(text):
    return {"role": "user", "content": text}


def said(text):
    return {"role": "assistant", "content": text}


PAIRS = [
    {"prompt": [user(prompt)], "chosen": [said(chosen)], "rejected": [said(rejected)]}
    for prompt, chosen, rejected in [
        ("1 + 1?", "2", "it is 3, or 4"),
        ("say a long word", "extraordinary", "ex"),
        ("12 + 30?", "42", "41"),
        ("why?", "because", "no"),
    ]
]


def with_rows(job, name, rows, **rollout):
    (job.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job.edit(
        algorithm={"name": name},
        rewards=[],
        data={"shuffle": False},
        rollout={"prompts_per_step": len(rows), "max_new_tokens": 24, **rollout},
        train={"steps": 2, "learning_rate": RATE, "epsilon": EPSILON},
    )
    return job


def exported(job, name="run", *words):
    out = job.folder / "-".join(["exported", name, *words])
    assert main(["export", str(job.folder / name), str(out), *words]) == 0
    return out


def weights_in(folder):
    from safetensors.numpy import load_file

    return load_file(folder / "model.safetensors")


def trained_by_trl(kind, folder, out, **settings):
    """Take two steps on all the pairs, and give the trainer, its steps' logs and its last eval."""
    import trl
    from datasets import Dataset

    config = getattr(trl, f"{kind}Config")(
        output_dir=str(out),
        per_device_train_batch_size=len(PAIRS),
        per_device_eval_batch_size=len(PAIRS),
        max_steps=2,
        learning_rate=RATE,
        adam_epsilon=EPSILON,
        lr_scheduler_type="constant",
        optim="adamw_torch",
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        model_init_kwargs={"dtype": "float32"},
        **settings,
    )
    rows = Dataset.from_list(PAIRS)
    trainer = getattr(trl, f"{kind}Trainer")(
        str(folder), args=config, train_dataset=rows, eval_dataset=rows
    )
    trainer.train()
    return trainer, trainer.state.log_history[:2], trainer.evaluate()


def assert_same_updates(job, trainer, start):
    """Compare what the two steps changed, as the weights themselves would hide an error."""
    ours, initial = weights_in(exported(job)), weights_in(start)
    theirs = {name: x.detach().numpy() for name, x in trainer.model.named_parameters()}
    tiny.assert_close(
        *({n: x - initial[n] for n, x in one.items()} for one in (ours, theirs)), 2e-3
    )


def column(records, name):
    return [record[name] for record in records]


@slow
def test_two_updates_of_dpo_are_trls_and_a_resume_is_exact(job, models, tmp_path):
    # TRL would train on a newline after the turn's end too, and this template has none.
    with_rows(job, "dpo", PAIRS, temperature=0.5)
    job.edit(algorithm={"beta": 0.3}, data={"validation": "rows.jsonl"})
    result = job.train()
    trainer, steps, held_out = trained_by_trl("DPO", models(), tmp_path / "trl", beta=0.3)
    names = {"loss": "loss", "grad_norm": "grad_norm", "pairs/margin": "rewards/margins"}
    names |= {"pairs/chosen": "rewards/chosen", "pairs/rejected": "rewards/rejected"}
    for ours, theirs in names.items():
        assert column(result.metrics, ours) == pytest.approx(column(steps, theirs), 2e-3, 1e-5)
    assert result.metrics[1]["pairs/accuracy"] == pytest.approx(steps[1]["rewards/accuracies"])
    losses = [math.log(2), held_out["eval_loss"]]
    assert column(result.validation, "validation/loss") == pytest.approx(losses, 2e-3)
    assert result.validation[1]["validation/accuracy"] == held_out["eval_rewards/accuracies"]
    assert_same_updates(job, trainer, models())
    assert set(metric_names(make_plan(load(job.file)))) == {
        *result.metrics[0],
        *result.validation[0],
    }

    job.train("other", run__stop_after=1)
    job.train("other")
    assert (job.difference(), job.broken_link("other")) == (None, None)
    assert column(job.samples(1)[:2], "advantage") == [1, -1]
    assert main(["report", str(job.folder / "run")]) == 0


@slow
def test_two_updates_of_a_reward_model_are_trls_on_a_mesh(job, models, tmp_path):
    start = models(num_labels=1)
    with_rows(job, "reward_model", PAIRS)
    job.edit(
        model={"name": str(start)},
        data={"validation": "rows.jsonl"},
        train={"mesh": {"fsdp": 2, "tensor": 2}},
    )
    result = job.train()
    trainer, steps, held_out = trained_by_trl("Reward", start, tmp_path / "trl")
    names = {"loss": "loss", "grad_norm": "grad_norm"}
    for ours, theirs in (names | {"pairs/margin": "margin", "pairs/accuracy": "accuracy"}).items():
        assert column(result.metrics, ours) == pytest.approx(column(steps, theirs), 2e-3)
    assert result.validation[1]["validation/loss"] == pytest.approx(held_out["eval_loss"], 2e-3)
    assert result.validation[1]["validation/accuracy"] == held_out["eval_accuracy"]
    assert_same_updates(job, trainer, start)


def scores_by(model, folder, conversations):
    """Score as TRL's GRPOTrainer does: in one padded batch."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    texts = tokenizer.apply_chat_template(conversations, tokenize=False)
    inputs = tokenizer(texts, padding=True, add_special_tokens=False, return_tensors="pt")
    return model(**inputs).logits[:, 0].detach().numpy()


@slow
def test_a_trained_reward_model_gives_its_scores_in_trl_in_peft_and_as_a_reward(
    job, models, tmp_path, capsys
):
    from datasets import Dataset
    from peft import PeftModel
    from transformers import AutoModelForSequenceClassification
    from trl import RewardConfig, RewardTrainer

    reinforce = job.file.read_text()
    with_rows(job, "reward_model", PAIRS)
    job.edit(model={"lora": {"rank": 4}}, data={"validation": "rows.jsonl"})
    job.train("scorer", run__stop_after=1)
    last = job.train("scorer").validation[-1]
    assert last["validation/loss"] < math.log(2) - 0.01

    settings = RewardConfig(str(tmp_path / "trl"), bf16=False, use_cpu=True, report_to="none")
    folder, rows = exported(job, "scorer"), Dataset.from_list(PAIRS)
    trainer = RewardTrainer(str(folder), args=settings, train_dataset=rows, eval_dataset=rows)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(last["validation/loss"], 1e-4)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    base = AutoModelForSequenceClassification.from_pretrained(models(), num_labels=1)
    adapted = PeftModel.from_pretrained(base, exported(job, "scorer", "--adapter"))
    talks = [pair["prompt"] + pair["chosen"] for pair in PAIRS]
    wanted = scores_by(model, folder, talks)
    np.testing.assert_allclose(scores_by(adapted, folder, talks), wanted, atol=1e-4)
    assert main(["eval", str(tmp_path / "scorer")]) == 2
    assert "writes no text" in capsys.readouterr().err

    job.file.write_text(reinforce)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    job.edit(rewards=[{"model": "scorer"}])
    job.train(run__stop_after=1)
    shutil.rmtree(tmp_path / "scorer")  # The run has its own copy.
    job.edit(rewards=[{"model": "./scorer"}])
    job.train(run__stop_after=2)
    samples = job.samples(2)
    talks = [[*s["row"]["prompt"], said(s["completion"])] for s in samples]
    found = [sample["rewards"]["scorer"] for sample in samples]
    np.testing.assert_allclose(found, scores_by(model, folder, talks), atol=1e-4)


@pytest.mark.extra
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe", "qwen3_5", "qwen3_5_text"])
def test_transformers_gives_the_held_out_loss_of_other_families_on_replicas(job, models, family):
    from transformers import AutoModelForSequenceClassification

    has_tower = family == "qwen3_5"
    start = (
        save_with_a_tower(job.folder / "model", family) if has_tower else model_of(models, family)
    )
    with_rows(job, "reward_model", PAIRS)
    job.edit(
        model={"name": str(start)},
        data={"validation": "rows.jsonl"},
        train={"mesh": {"replica": 2, "fsdp": 1}},
    )
    found, folder = job.train().validation[-1]["validation/loss"], exported(job)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    assert model.config.architectures == [type(model).__name__]
    good, bad = (
        scores_by(model, folder, [pair["prompt"] + pair[side] for pair in PAIRS])
        for side in ("chosen", "rejected")
    )
    assert found == pytest.approx(np.logaddexp(0, bad - good).mean(), 1e-3)
    assert found < math.log(2) - 0.01


def texts_of(job, **keys):
    """Give each row's prompt and its sides' trained text."""
    plan = make_plan(load(job.file, keys))
    decode, found = plan.tokenizer.inner.backend_tokenizer.decode, []
    for prompt in plan.train:
        good, bad = (one.branches[0] for one in plan.train.episodes(prompt))
        assert good.prompt.key == bad.prompt.key
        parts = good.prompt.ids, good.ids[good.sampled], bad.ids[bad.sampled]
        found.append([decode(ids.tolist(), False) for ids in parts])
    return found


def test_every_form_of_a_pair_gives_the_same_tokens(job):
    whole = {"chosen": [user("q"), said("7")], "rejected": [user("q"), said("b")]}
    rows = [
        {"prompt": [user("q")], "chosen": [said("7")], "rejected": [said("b")]},
        {"prompt": "q", "chosen": "7", "rejected": "b"},
        {"question": "q", "Chosen": 7.0, "rejected": [said("b"), user("bye")]},
        whole,
        {"prompt": "q", **whole},
        {"prompt": [user("q")], **whole},
    ]
    wanted = ["<|im_start|>uq<|im_end|><|im_start|>a", "7<|im_end|>", "b<|im_end|>"]
    assert texts_of(with_rows(job, "dpo", rows)) == [wanted] * len(rows)


def test_two_whole_texts_part_before_a_word_and_stay_out_of_the_template(job):
    with_rows(job, "dpo", [{"chosen": "the sky is blue", "rejected": "the sky is green"}])
    assert texts_of(job) == [["the sky is", " blue<|endoftext|>", " green<|endoftext|>"]]


def test_a_token_that_merges_with_one_answer_is_trained_on_both_sides(job, models):
    folder = shutil.copytree(models(), job.folder / "model")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["ab"] = len(tokenizer["model"]["vocab"])
    tokenizer["model"]["merges"] = [["a", "b"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with_rows(job, "dpo", [{"chosen": "xab", "rejected": "xac"}])
    assert texts_of(job, **{"model.name": folder}) == [["x", "ab<|endoftext|>", "ac<|endoftext|>"]]


def test_earlier_turns_are_context_and_saying_nothing_may_be_rejected(job):
    before = [user("a"), said("b"), user("c")]
    with_rows(job, "dpo", [{"chosen": [*before, said("d")], "rejected": [*before, said("")]}])
    assert texts_of(job)[0][1:] == ["d<|im_end|>", "<|im_end|>"]


@pytest.mark.parametrize("name", ["dpo", "reward_model"])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "chosen": "b"}, "'rejected' is missing"),
        ({"prompt": "a", "chosen": "b", "rejected": [said("b")]}, "are equal"),
        ({"prompt": "a", "chosen": "", "rejected": "b"}, "an answer is empty"),
        ({"prompt": "a", "chosen": {"b": 1}, "rejected": "b"}, "must be text or a list"),
        ({"chosen": "a", "rejected": "b"}, "no `prompt`"),
        ({"chosen": [user("a"), said("b")], "rejected": [user("c"), said("b")]}, "must part at"),
        ({"chosen": [user("a"), said("b")], "rejected": [user("a")]}, "must part at"),
        ({"prompt": "a", "chosen": "b", "rejected": "c" * 24}, "more than 24 tokens"),
        ({"prompt": "a", "chosen": "b", "rejected": "c" * 10**6}, "more than 24 tokens"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_row_that_is_no_pair_is_refused_by_its_line(job, name, row, cause):
    with pytest.raises(Refusal, match=f"rows.jsonl.*line 2.*{cause}"):
        with_rows(job, name, [PAIRS[0], row]).train()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"name": "dpo", "kl_coef": 0.1}, "kl_coef does not apply to dpo"),
        ({"name": "reward_model", "aggregation": "token_mean"}, "averages over pairs"),
        ({"name": "dpo", "teacher": "a/b"}, "dpo samples nothing"),
        ({"beta": 0.04}, "algorithm.kl_coef"),
    ],
)
def test_settings_that_pairs_cannot_have_are_refused(job, keys, cause):
    with pytest.raises(Refusal, match=cause):
        load(job.file, {"algorithm": keys})


@pytest.mark.parametrize("name", ["sft", "dpo", "reward_model"])
def test_an_unset_limit_fits_the_longest_answer_up_to_the_models_context(job, name):
    def limit(letters):
        row = {"prompt": "a", "completion": "b" * letters, "chosen": "b" * letters, "rejected": "c"}
        with_rows(job, name, [row])
        config = load(job.file).model_dump(exclude_unset=True)
        del config["rollout"]["max_new_tokens"]
        return make_plan(load(config)).config.rollout.max_new_tokens

    assert (limit(5), limit(900)) == (512, 901)
    with pytest.raises(Refusal, match=r"line 1: more than 2048 tokens.*the model's context"):
        limit(2048)


@slow
def test_a_run_keeps_the_limit_that_it_began_with_and_so_its_rows(job):
    with_rows(job, "sft", [{"prompt": "a", "completion": "b" * n} for n in (5, 600)])
    job.edit(data={"overlong": "drop"})
    job.train(run__stop_after=1)
    job.file.write_text(job.file.read_text().replace("  max_new_tokens: 24\n", ""))
    assert len(make_plan(load(job.file, {"run.dir": job.folder / "new"})).train) == 2
    job.train()
    assert column(job.run().manifest()["starts"], "train_rows") == [1, 1]
