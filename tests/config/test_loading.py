import pytest

from grpojax import Config, Refusal
from grpojax.config import yaml_text
from grpojax.config.loading import load, parse_overrides
from grpojax.config.presets import PRESETS

BASE = "model: {name: m}\ndata: {train: rows.jsonl}\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(text, *words, encoding="utf-8"):
        (tmp_path / "configs").mkdir(exist_ok=True)
        (tmp_path / "configs/job.yaml").write_bytes((BASE + text).encode(encoding))
        return load("configs/job.yaml", parse_overrides(words))

    monkeypatch.chdir(tmp_path)
    return read


def test_later_wins_from_schema_to_command_line(read):
    text = "algorithm: {kl_coef: 0.5, lam: 0.5}\ntrain: {epochs: 2}\nrewards: [gsm8k]"
    config = read(
        text, "algorithm.name=ppo", "algorithm.lam=0.25", "train.steps=7", "rewards.0.weight=3"
    )
    assert (
        config.algorithm.gamma,
        config.train.passes,
        config.algorithm.kl_coef,
        config.algorithm.lam,
    ) == (1, 4, 0.5, 0.25)
    assert (config.train.steps, config.train.epochs, config.rewards[0].weight) == (7, None, 3)


def test_a_config_object_takes_presets_and_overrides():
    config = Config(model={"name": "m"}, data={"train": "/d"}, algorithm={"name": "dapo"})
    assert config.algorithm.clip_high == 0.28
    assert load(config, {"train.steps": 2}) == config.changed("train", steps=2)
    assert load(config, {"algorithm.name": "grpo"}).algorithm.clip_high == 0.2


@pytest.mark.parametrize("old", PRESETS)
def test_a_preset_named_over_a_stored_config_gives_what_it_gives_alone(old):
    def of(name):
        teacher = "t" if name == "distill" else None
        return {"algorithm": {"name": name, "teacher": teacher}, "rewards": ["length"]}

    tree = {"run": {"dir": "/r"}, "model": {"name": "m"}, "data": {"train": "/d"}}
    stored = load(tree, of(old)).model_dump(mode="json")
    for new in PRESETS:
        assert load(stored, of(new)).model_dump() == load(tree, of(new)).model_dump()


def test_a_models_revision_goes_when_another_model_is_named():
    tree = {"model": {"name": "a/m", "revision": "abc"}, "data": {"train": "/d"}}
    assert load(tree, {"model.name": "a/m"}).model.revision == "abc"
    assert load(tree, {"model.name": "a/other"}).model.revision is None
    assert load(tree, {"model.revision": "def", "model.name": "a/other"}).model.revision == "def"


def test_paths_count_from_the_file_or_from_the_working_folder(read, tmp_path):
    config = read("rewards: ['r.py:f']", "data.validation=held.csv")
    assert (config.data.train, config.rewards[0].function) == (
        f"{tmp_path}/configs/rows.jsonl",
        f"{tmp_path}/configs/r.py:f",
    )
    assert (config.data.validation, config.run.dir) == (
        f"{tmp_path}/held.csv",
        f"{tmp_path}/runs/job",
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_read_as_people_mean_them(read, encoding):
    words = "model.revision=0123456", "data.system_prompt=Say: yes # or no"
    config = read(
        "train:\r\n  learning_rate: 1e-6\r\n  steps: 010\r\nvalidation:\r\n",
        *words,
        encoding=encoding,
    )
    assert (config.train.learning_rate, config.train.steps) == (1e-6, 10)
    assert (config.model.revision, config.data.system_prompt) == ("0123456", "Say: yes # or no")


def test_what_is_written_reads_back_the_same():
    tree = {"a": ["1e-6", "089", "no", "2026-01-01", 1e-8, 1e22, None, "é"]}
    assert yaml_text.parse(yaml_text.write(tree), "") == tree


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {learning_rte: 1}", "Did you mean train.learning_rate"),
        ("train: {temperature: 1}", "Did you mean rollout.temperature"),
        ("train:\n  steps: 1\n  steps: 2", 'line 5: .* duplicate key "steps"'),
        ("train:\n\tsteps: 1", "line 4.*not tabs"),
        ("train: {steps: true}", "train.steps cannot be True"),
        ("train: {microbatch_tokens: big}", "valid integer.*or 'auto'"),
        ("train: {steps: 1, epochs: 1}", "Set one of them"),
        ("train: {minibatches: 9}", "whole groups"),
        ("algorithm: {importance_mask: [0.5]}", "importance_mask cannot be .* two numbers"),
        ("train: {betas: [0.9]}", "betas cannot be .* two numbers"),
        ("rollout: {top_k: 5000}", "rollout.top_k"),
        ("algorithm: {top_entropy_quantile: 0.2}", "not supported. Every sampled token"),
        ("algorithm: {sync_ref_model: true}", "not supported. The reference"),
        ("train: {optimizer: muon}", "not supported. The optimizer is AdamW"),
        ("train: {neftune_noise_alpha: 5}", "not supported"),
        ("trian: {steps: 5}", "Did you mean train"),
        ("rollout: {temperature: 0}", "greater than 0"),
        ("rollout: {group_size: 1}", "nothing to compare with"),
        ("algorithm: {name: sac}", "'grpo', 'rloo'"),
        ("algorithm: {kl_coef: 0.1, kl_estimator: k1}", "expected gradient is zero"),
        ("algorithm: {name: cispo, dual_clip: 3}", "dual_clip applies only"),
        ("algorithm: {name: ppo, scale: group}", "does not apply"),
        ("algorithm: {name: rltt}\ntrain: {passes: 2}", "has no ratio"),
        ("train:\n  steps:\xa01", "no-break spaces"),
        ("x: &a [*a]", "not usable YAML"),
    ],
)
def test_a_refusal_names_the_key_and_the_remedy(read, text, message):
    with pytest.raises(Refusal, match=message):
        read(text)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("data.max_response_length", "rollout.max_new_tokens"),
        ("actor_rollout_ref.rollout.n", "rollout.group_size"),
        ("actor_rollout_ref.rollout.val_kwargs.n", "validation.samples"),
        ("actor_rollout_ref.model.path", "model.name"),
        ("train.lr", "train.learning_rate"),
        ("beta", "algorithm.kl_coef"),
        ("algorithm.epsilon", "algorithm.clip_low"),
        ("num_generations", "rollout.group_size"),
    ],
)
def test_a_key_of_trls_or_verls_is_answered_with_ours(theirs, ours):
    with pytest.raises(Refusal, match=f"Unknown key {theirs}. .* is {ours} here"):
        load("quickstart", {theirs: 1})


@pytest.mark.slow
def test_the_table_of_names_holds_our_keys_and_trls():
    import inspect

    import trl

    from grpojax.config.loading import schema_keys
    from grpojax.config.other_names import NAMES, UNSUPPORTED

    trls = {*trl.GRPOConfig.__dataclass_fields__, *inspect.signature(trl.GRPOTrainer).parameters}
    assert {name for names in NAMES for name in names.trl.split()} <= trls
    assert {name for names in UNSUPPORTED for name in names.split()} <= trls
    assert {names.ours for names in NAMES} <= dict(schema_keys()).keys()
