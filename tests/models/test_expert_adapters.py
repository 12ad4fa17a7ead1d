"""Adapters on experts, against PEFT's on parameters."""

import numpy as np
import pytest

from grpojax import Refusal
from grpojax.cli.main import main
from grpojax.config.loading import load
from grpojax.planning.plan import make_plan
from tests import naive, tiny
from tests.families import model_of
from tests.pairs import WITH_EXPERTS
from tests.parts import make_algorithm, make_groups, state_of, train_on

pytestmark = pytest.mark.slow
RATE = 3e-3


def families(always):
    return [pytest.param(x, marks=[] if x == always else pytest.mark.extra) for x in WITH_EXPERTS]


@pytest.mark.parametrize("family", families(always="gpt_oss"))
def test_two_updates_from_a_peft_adapter_match_peft_on_a_mesh(family, models, tmp_path):
    from peft import LoraConfig, get_peft_model

    folder = model_of(models, family)
    shape = LoraConfig(
        r=2,
        lora_alpha=3,
        target_modules=["o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        init_lora_weights=False,
    )
    model = get_peft_model(naive.load(folder), shape)
    model.save_pretrained(tmp_path)
    keys = {"train__learning_rate": RATE, "train__epsilon": 1e-3, "model__lora": {"init": tmp_path}}
    algorithm = make_algorithm(folder, mesh=(2, 2), **keys)
    reference = naive.Trainer(model, algorithm.config)
    for groups in (make_groups(seed) for seed in (0, 1)):
        loss = train_on(algorithm, groups, RATE)["loss"]
        assert loss == pytest.approx(reference.step(groups), abs=1e-4)
    for ours, theirs, tolerance in (("mu", "exp_avg", 1e-3), ("params", "params", 1e-4)):
        wanted = {name.replace(".default", ""): x for name, x in reference.state(theirs).items()}
        assert any("experts.base_layer.lora_B" in name for name in wanted)
        tiny.assert_close(state_of(algorithm, ours), wanted, tolerance)


@pytest.mark.parametrize("family", families(always="qwen3_moe"))
def test_a_worker_samples_the_policy_that_either_export_holds(family, models, tmp_path):
    from peft import PeftModel

    folder = model_of(models, family)
    job, run = tiny.Job(folder, tmp_path), str(tmp_path / "run")
    job.edit(
        model={"lora": {"rank": 2, "targets": ["all-linear", "experts"]}},
        train={"steps": 2, "learning_rate": 1e-2},
        checkpoint={"every_steps": 1},
    )
    metrics = job.train(rollout__layout="resident").metrics
    assert max(record["sampling/logprob_gap"] for record in metrics) < 1e-4
    learned = [x for name, x in job.arrays().items() if "experts.lora_B" in name]
    assert learned and all(np.any(x) for x in learned)

    merged, adapter = tmp_path / "merged", tmp_path / "adapter"
    for words in ([merged], [adapter, "--adapter"]):
        assert main(["export", run, *map(str, words), "--step", "1", "--dtype", "float32"]) == 0
    pairs = [(sample["prompt_ids"], sample["completion_ids"]) for sample in job.samples(2)]
    sampled = np.concatenate([sample["logprobs"] for sample in job.samples(2)])
    for model in (naive.load(merged), PeftModel.from_pretrained(naive.load(folder), adapter)):
        np.testing.assert_allclose(naive.logprobs(model, pairs), sampled, atol=2e-4)


def test_a_model_without_experts_is_refused(models, tmp_path):
    with pytest.raises(Refusal, match="llama has no experts to adapt"):
        make_plan(load(tiny.Job(models(), tmp_path).file, {"model.lora.targets": ["experts"]}))
