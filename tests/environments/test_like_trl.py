"""One environment file, trained for a step by TRL and by grpojax, on the same sampled turns."""

import json
import runpy

import pytest

from tests import agents, parts, tiny

pytestmark = pytest.mark.slow

SHOP = '''
async def price(item: str) -> dict:
    """Look up a price.

    Args:
        item: What to look up.
    """
    return {"pear": {"cents": 30, "note": "é\\n\\"ripe\\""}}[item]


class Shop:
    def reset(self, wanted, **row):
        self.wanted, self.count = wanted, 0
        return f" Buy {wanted}."

    def buy(self, count: int) -> int:
        """Buy some.

        Args:
            count: How many.
        """
        self.count += count
        return self.count

    def get_reward(self):
        return -abs(self.count - self.wanted)


SEEN = []


def bought(prompts, completions, completion_ids, environments, wanted, **rest):
    SEEN.append((prompts, completions, completion_ids, wanted))
    return [shop.count / 4 for shop in environments]
'''
ROW = {"prompt": [{"role": "user", "content": "Go."}], "wanted": 3}


def scripts(name):
    def call(tool, **arguments):
        if "llama" in name:
            return json.dumps({"name": tool, "parameters": arguments})
        return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"

    def thinking(text):
        return f"<think>\n{text}\n</think>\n\n" * (name == "qwen3")

    two = call("buy", count=2) + ("" if "llama" in name else "\n" + call("buy", count=5))
    return [
        [
            thinking("a") + call("price", item="pear"),
            thinking("b") + call("buy", count="3"),
            "One.",
        ],
        [two, call("price", item="fig"), call("steal"), thinking("c") + "Two."],
        ["Three."],
        [call("buy", count=1)[:-20] + call("buy", count=1)[-12:]],
    ]


def trl_step(job, turns):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from tests import naive

    code, found = runpy.run_path(str(job.folder / "shop.py")), {}

    class Gradient(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            found["gradient"] = {n: x.grad.numpy().copy() for n, x in model.named_parameters()}

    shape = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 600}
    plain = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    arguments = GRPOConfig(str(job.folder / "trl"), max_steps=1, max_grad_norm=0, **shape, **plain)
    trainer = GRPOTrainer(
        naive.load(job.model),
        code["bought"],
        arguments,
        Dataset.from_list([ROW]),
        callbacks=[Gradient()],
        tools=[code["price"]],
        environment_factory=code["Shop"],
    )
    encode = trainer.processing_class.encode
    left = [[encode(turn + trainer.processing_class.eos_token) for turn in own] for own in turns]

    def generate(prompt_ids, *_, **__):
        return [own.pop(0) for own in left if own], None, None

    def keep(inputs, score=trainer._generate_and_score_completions):
        batch = score(inputs)
        found.update(batch)
        return batch

    trainer._generate_single_turn, trainer._generate_and_score_completions = generate, keep
    trainer.train()
    return found, trainer.state.log_history[-1], code["SEEN"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_ids_masks_rewards_and_gradient_agree(name, models, tmp_path, monkeypatch):
    from grpojax.config.functions import load_function

    job = agents.make_job(models, tmp_path, name)
    (tmp_path / "shop.py").write_text(SHOP)
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROW))
    job.edit(
        environment={"tools": ["shop.py:price"], "factory": "shop.py:Shop"},
        rewards=["shop.py:bought"],
        rollout={"group_size": 4, "max_new_tokens": 600},
        train={"max_grad_norm": None},
    )
    agents.script(monkeypatch, job, *scripts(name))
    [metrics] = job.train().metrics
    theirs, logged, seen = trl_step(job, scripts(name))

    for n, sample in enumerate(job.samples(1)):
        length = int(theirs["completion_mask"][n].sum())
        assert sample["prompt_ids"] == theirs["prompt_ids"][n].tolist()
        assert sample["completion_ids"] == theirs["completion_ids"][n, :length].tolist()
        assert sample["sampled"] == theirs["tool_mask"][n, :length].bool().tolist()
    assert load_function(f"{tmp_path}/shop.py:bought", "").__globals__["SEEN"] == seen
    assert metrics["tools/failure_frequency"] > 0
    for key in (
        "tools/call_frequency",
        "tools/failure_frequency",
        "completions/mean_length",
        "rewards/Shop/mean",
        "rewards/bought/mean",
    ):
        assert metrics[key] == pytest.approx(logged[key]), key

    # After one step, Adam's first moment is a tenth of the gradient.
    tensors, arrays = parts.open_model(job.model)[1].tensors, job.arrays()
    moments = {name.rpartition("mu")[2][1:]: x for name, x in arrays.items() if "mu" in name}
    ours = {
        public: 10 * layer
        for name, x in moments.items()
        for public, layer in zip(
            tensors[name].public, x if tensors[name].is_stacked else [x], strict=True
        )
    }
    tiny.assert_close(ours, theirs["gradient"], 1e-3)
