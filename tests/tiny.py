"""Small random models of the real architectures, and small runs on them."""

import json
import os
import socket
import string
import subprocess
import sys
from pathlib import Path

import numpy as np

import grpojax
from grpojax.config import yaml_text
from grpojax.models.sharding import MeshShape
from grpojax.records.folder import RunFolder

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<unk>"]
LETTERS = string.digits + string.ascii_lowercase + " +?.,\n#W"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a{{ opening | default('') }}{% endif %}"
)
SHAPE = {
    "vocab_size": 64,  # More than the tokenizer has, as in Qwen.
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
REWARDS = """
def digits(completions, **kwargs):
    return [sum(letter.isdigit() for letter in text) / 8 for text in completions]
"""


def mesh_of(fsdp, tensor, replica=1):
    return MeshShape(replica=replica, fsdp=fsdp, tensor=tensor).build()


def save_tokenizer(folder, template=TEMPLATE):
    from tokenizers import Tokenizer, decoders
    from tokenizers.models import BPE

    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *LETTERS])}
    tokenizer = Tokenizer(BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": SPECIAL[0],
        "pad_token": SPECIAL[0],
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save_model(folder, family, shard="1GB", loops=2, seed=0, **settings):
    """Have transformers make the model. Ouro is its Llama with Ouro's further tensors.

    With `num_labels` it is a sequence classifier.
    """
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

    torch.manual_seed(seed)
    config = AutoConfig.for_model("llama" if family == "ouro" else family, **SHAPE | settings)
    kind = AutoModelForSequenceClassification if "num_labels" in settings else AutoModelForCausalLM
    model, size = kind.from_config(config), config.hidden_size
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.1)
        if family == "gemma4_text" and "q_norm" in name:  # Nothing else scales its scores down.
            parameter.data /= len(parameter) ** 0.5
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer.normal_(0.8, 0.1)
    model.save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder)
    if family == "ouro":
        tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
        for name in [name for name in tensors if name.endswith("layernorm.weight")]:
            tensors[name.replace(".weight", "_2.weight")] = 0.5 + 0.1 * torch.randn(size)
        tensors["model.early_exit_gate.weight"] = 0.1 * torch.randn(1, size)
        tensors["model.early_exit_gate.bias"] = torch.randn(1)
        save_file(tensors, folder / "model.safetensors")
        edit_config(
            folder,
            model_type="ouro",
            architectures=["OuroForCausalLM"],
            auto_map={"AutoConfig": "configuration_ouro.OuroConfig"},
            total_ut_steps=loops,
            early_exit_threshold=1.0,
        )
        (folder / "configuration_ouro.py").write_text("raise SystemExit('remote code ran')\n")
    return folder


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))


def grpojax_command(*words, devices=1, program=("-m", "grpojax"), **options):
    """Start the command in a new process."""
    return subprocess.Popen(
        [sys.executable, *program, *map(str, words)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | options.pop("env", {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def users_environment(cache):
    """Give the variables without the tests' settings of JAX and XLA, and with an empty cache."""
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    return plain | {"XDG_CACHE_HOME": str(cache)}


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def is_alive(pid):
    try:
        return not Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return False


class Job:
    """A config file for three steps of 2 × 4 on a small model, rewarded for writing digits."""

    def __init__(self, model, folder):
        self.folder, self.file = folder, folder / "job.yaml"
        if model is None:  # The folder holds a job already.
            return
        (folder / "rewards.py").write_text(REWARDS)
        rows = [{"prompt": f"{n} + {n * n}?", "answer": n + n * n} for n in range(1, 8)]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = {
            "run": {"dir": "run"},
            "model": {"name": str(model), "dtype": "float32"},
            "data": {"train": "rows.jsonl"},
            "rewards": ["rewards.py:digits"],
            "rollout": {
                "engine": "jax",
                "prompts_per_step": 2,
                "group_size": 4,
                "max_new_tokens": 8,
            },
            "train": {"steps": 3, "learning_rate": 1e-3, "mesh": {"fsdp": 1}},
        }
        self.file.write_text(yaml_text.write(config))

    def edit(self, **sections):
        """Change keys in the config file."""
        config = yaml_text.parse(self.file.read_text(), "job")
        for name, keys in sections.items():
            config[name] = config.get(name, {}) | keys if isinstance(keys, dict) else keys
        self.file.write_text(yaml_text.write(config))

    def train(self, name="run", rewards=None, **overrides):
        """Train in this process. `train__steps=2` stands for `train.steps=2`."""
        keys = {key.replace("__", "."): value for key, value in overrides.items()}
        return grpojax.train(
            self.file, rewards=rewards, overrides={"run.dir": self.folder / name} | keys
        )

    def start(self, name="run", *words, **options):
        return grpojax_command(
            "train", self.file, f"run.dir={self.folder / name}", *words, **options
        )

    def run(self, name="run"):
        return RunFolder(self.folder / name)

    def samples(self, step, name="run"):
        return self.run(name).records(f"samples/step_{step:06}.jsonl")

    def arrays(self, name="run"):
        from grpojax.records.checkpoints import read_arrays

        return read_arrays(self.run(name).checkpoint(self.run(name).saved_steps()[-1]))

    def difference(self, one="run", other="other"):
        from grpojax.records.audit import first_difference

        return first_difference(self.run(one), self.run(other))

    def broken_link(self, name="run"):
        from grpojax.records.audit import first_broken_link

        return first_broken_link(self.run(name))


def start_pair(job, name, *words, **more):
    """Start two hosts on loopback, with two devices each."""
    usual = "train.mesh.fsdp=auto", "train.epsilon=1e-4", "cluster.heartbeat_seconds=10"
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        cluster = f"cluster.coordinator=127.0.0.1:{free.getsockname()[1]}", "cluster.processes=2"
    options = {"devices": 2, "env": {"GLOO_SOCKET_IFNAME": "lo"}, **more}
    return [
        job.start(name, *usual, *cluster, f"cluster.process_id={n}", *words, **options)
        for n in (0, 1)
    ]


def train_pair(job, name, *words):
    pair = start_pair(job, name, *words)
    try:
        return "".join(map(finish, pair))
    finally:
        pair[1].kill()


def assert_close(found, wanted, tolerance):
    """Compare arrays by name, each relative to its own largest value."""
    assert found.keys() == wanted.keys()
    for name in wanted:
        scale = np.abs(wanted[name]).max()
        np.testing.assert_allclose(
            found[name], wanted[name], atol=tolerance * scale + 1e-9, rtol=0, err_msg=name
        )


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def largest_file(folder):
    return max(
        (path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )
