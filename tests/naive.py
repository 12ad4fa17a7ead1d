"""The slow, obvious versions in PyTorch: one whole sequence at a time, written from the papers."""

import copy
import json
import statistics

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


class Ouro(torch.nn.Module):
    def __init__(self, folder, loops):
        super().__init__()
        self.config, self.loops = json.loads((folder / "config.json").read_text()), loops
        tensors = load_file(folder / "model.safetensors")
        self.w = {
            name: torch.nn.Parameter(x.clone(), "gate." not in name) for name, x in tensors.items()
        }
        self.all = torch.nn.ParameterList(self.w.values())

    def named_parameters(self, **_):
        return self.w.items()

    def norm(self, x, name):
        return (
            x
            / (x.pow(2).mean(-1, keepdim=True) + self.config["rms_norm_eps"]).sqrt()
            * self.w[f"{name}.weight"]
        )

    def attention(self, x, at):
        size = self.config["head_dim"]
        q, k, v = (
            (x @ self.w[f"{at}.{p}_proj.weight"].T).view(len(x), -1, size).transpose(0, 1)
            for p in "qkv"
        )
        angles = torch.arange(len(x))[:, None] * self.config["rope_parameters"]["rope_theta"] ** (
            -torch.arange(0, size, 2) / size
        )
        q, k = (torch.complex(*y.chunk(2, -1)) * torch.exp(1j * angles) for y in (q, k))
        k, v = (y.repeat_interleave(len(q) // len(y), 0) for y in (k, v))
        scores = (q @ k.conj().mT).real / size**0.5 + torch.full((len(x), len(x)), -torch.inf).triu(
            1
        )
        return (scores.softmax(-1) @ v).transpose(0, 1).flatten(1) @ self.w[f"{at}.o_proj.weight"].T

    def forward(self, ids):
        """Give each loop's logits, hidden states and exit gates."""
        w, h, after = self.w, self.w["model.embed_tokens.weight"][ids], []
        for _ in range(self.loops):
            for layer in range(self.config["num_hidden_layers"]):
                at = f"model.layers.{layer}"
                h = h + self.norm(
                    self.attention(self.norm(h, f"{at}.input_layernorm"), f"{at}.self_attn"),
                    f"{at}.input_layernorm_2",
                )
                x = self.norm(h, f"{at}.post_attention_layernorm")
                x = torch.nn.functional.silu(x @ w[f"{at}.mlp.gate_proj.weight"].T) * (
                    x @ w[f"{at}.mlp.up_proj.weight"].T
                )
                h = h + self.norm(
                    x @ w[f"{at}.mlp.down_proj.weight"].T, f"{at}.post_attention_layernorm_2"
                )
            h = self.norm(h, "model.norm")
            after.append(h)
        h = torch.stack(after)
        gates = torch.sigmoid(
            h @ w["model.early_exit_gate.weight"][0] + w["model.early_exit_gate.bias"]
        )
        return h @ w["lm_head.weight"].T, h, gates


def load(folder):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None  # Here that id is a token like any other.
    return model


def shaped_as(ours, theirs):
    """Give our matrices transformers' shapes. Experts with biases are gpt-oss's, and [in, out]."""
    return {
        name: x.reshape(len(theirs[name]), -1, x.shape[1]).mT
        if f"{name}_bias" in theirs
        else x.reshape(theirs[name].shape)
        for name, x in ours.items()
    }


def outside(sets, vocabulary):
    """Mark what each token could not have been. An empty set excludes nothing."""
    rows, own = [], []
    for token in sets.tolist():
        if token >= 0:
            own.append(token)
        else:
            rows.append([bool(own) and other not in own for other in range(vocabulary)])
            own = []
    return torch.tensor(rows)


def forward(model, prompt, ids, temperature=1.0, sets=None):
    """Give log-probabilities [loops, tokens], entropies, last hidden states and gates."""
    tokens, scored = torch.tensor([*prompt, *ids]), slice(len(prompt) - 1, -1)
    if isinstance(model, Ouro):
        logits, hidden, gates = (x[:, scored] for x in model(tokens))
    else:
        output = model(tokens[None], output_hidden_states=True)
        logits, hidden, gates = output.logits[:, scored], output.hidden_states[-1][:, scored], None
    log_p = (logits / temperature).log_softmax(-1)
    entropy = -(log_p.exp() * log_p).sum(-1)[-1]
    if sets is not None:
        log_p = log_p.masked_fill(outside(sets, log_p.shape[-1]), -torch.inf).log_softmax(-1)
    return log_p[:, range(len(ids)), ids], entropy, hidden[-1], gates


def logprobs(model, pairs, temperature=1.0):
    with torch.no_grad():
        return np.concatenate(
            [forward(model, prompt, list(ids), temperature)[0][-1] for prompt, ids in pairs]
        )


def decoupled_advantages(groups):
    found = []
    for group in groups:
        scores, sums = [c.score for c in group.episodes], np.zeros(len(group.episodes))
        for name, weight in scores[0].weights.items():
            own = np.array([score.rewards[name] for score in scores], float)
            sums += weight * np.nan_to_num(
                (own - np.nanmean(own)) / (np.nanstd(own, ddof=1) + 1e-6)
            )
        found += list(sums)
    return [(x - np.mean(found)) / (np.std(found, ddof=1) + 1e-6) for x in found]


def outcome_advantages(groups, a, limit):
    if a.scale == "each_reward":
        return decoupled_advantages(groups)
    buffer, found = limit // 5 if a.overlong_buffer == "auto" else a.overlong_buffer, []
    for group in groups:
        rewards = [
            c.reward
            + (
                min(0, -(len(c.ids) - (limit - buffer)) / buffer * a.overlong_penalty)
                if buffer
                else 0
            )
            for c in group.episodes
        ]
        for index, reward in enumerate(rewards):
            peers = (
                rewards[:index] + rewards[index + 1 :] if a.baseline == "leave_one_out" else rewards
            )
            found.append(
                (reward - statistics.mean(peers))
                / (statistics.stdev(rewards) + 1e-6 if a.scale == "group" else 1)
            )
    return [x / (statistics.stdev(found) + 1e-6) for x in found] if a.scale == "batch" else found


def importance_weights(a, log_w):
    w = {"token": log_w, "geometric": log_w.mean(), "sequence": log_w.sum()}[
        a.importance_level
    ].exp()
    low, high = a.importance_mask or (0, torch.inf)
    return w.clamp(max=a.importance_cap or torch.inf) * ((low <= w) & (w <= high))


def policy_loss(a, log_p, old, engine, advantage, gates):
    ratio = (log_p[-1] - old).exp()
    if a.objective == "dppo":
        p, q = log_p[-1].exp(), engine.exp()
        return (
            -advantage
            * p
            / q
            * torch.where(advantage > 0, p - q <= a.clip_high, q - p <= a.clip_low)
        )
    if a.objective == "sapo":
        tau = torch.where(advantage > 0, *a.sapo_temperatures)
        return -advantage * 4 / tau * torch.sigmoid(tau * (ratio - 1))
    if a.objective == "rltt":
        weights = torch.arange(1.0, len(log_p) + 1)[:, None] ** (
            a.loop_alpha * (a.loop_weights == "progressive")
        )
        if a.loop_weights == "exit_pdf":
            weights = torch.stack(
                [gates[t] * (1 - gates[:t]).prod(0) for t in range(len(gates))]
            ).detach()
            weights[-1] = 1 - weights[:-1].sum(0)
        return -advantage * (weights / weights.sum(0) * log_p).sum(0)
    if a.objective == "cispo":
        return -ratio.clamp(max=1 + a.clip_high).detach() * advantage * log_p[-1]
    if a.objective == "sequence_clip":
        ratio = (log_p[-1] - old).mean().exp().expand(len(old))
    if a.objective == "sequence_clip" and a.teacher:  # Equation 14 of GSPO's paper.
        ratio = ratio.detach() * log_p[-1].exp() / log_p[-1].exp().detach()
    gain = torch.minimum(
        ratio * advantage, ratio.clamp(1 - a.clip_low, 1 + a.clip_high) * advantage
    )
    return -(
        torch.where(advantage < 0, torch.maximum(gain, a.dual_clip * advantage), gain)
        if a.dual_clip
        else gain
    )


class Trainer:
    def __init__(self, model, config, teacher=None):
        self.teacher = teacher
        self.model, self.reference, self.config = model, copy.deepcopy(model), config
        self.params = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.beta, train = config.algorithm.kl_coef, config.train
        if config.algorithm.baseline == "value":
            self.params["value_head.weight"] = torch.zeros(
                1, model.config.hidden_size, requires_grad=True
            )
            self.params["value_head.bias"] = torch.zeros(1, requires_grad=True)
        self.adam = torch.optim.AdamW(
            self.params.values(),
            train.learning_rate,
            train.betas,
            train.epsilon,
            train.weight_decay,
        )

    def run(self, model, sample):
        """Give what the model says at the sampled tokens. The others are only context."""
        found = []
        for branch in sample["c"].branches:
            tokens, kept = (
                (branch.prompt.ids.tolist(), branch.ids.tolist()),
                branch.sampled.tolist(),
            )
            sets, heat = (
                None if model is self.teacher else branch.sets,
                self.config.rollout.temperature,
            )
            log_p, entropy, hidden, gates = forward(model, *tokens, heat, sets)
            found.append((log_p.T[kept], entropy[kept], hidden[kept]))
        log_p, entropy, hidden = map(torch.cat, zip(*found, strict=True))
        return log_p.T, entropy, hidden, gates

    def value(self, hidden):
        return hidden @ self.params["value_head.weight"][0] + self.params["value_head.bias"]

    @torch.no_grad()
    def prepare(self, groups):
        a, limit = self.config.algorithm, self.config.rollout.max_new_tokens
        samples = [{"group": n, "c": c} for n, g in enumerate(groups) for c in g.episodes]
        for sample, advantage in zip(samples, outcome_advantages(groups, a, limit), strict=True):
            log_p, _, hidden, _ = self.run(self.model, sample)
            sample |= {
                "old": log_p[-1],
                "reference": self.run(self.reference, sample)[0][-1],
                "A": torch.full_like(log_p[-1], advantage),
            }
            if a.baseline == "value":
                rewards = -self.beta * (sample["old"] - sample["reference"])
                values = self.value(hidden)
                rewards[-1] += sample["c"].reward
                deltas = rewards + a.gamma * torch.cat([values[1:], torch.zeros(1)]) - values
                decay = (a.gamma * a.lam) ** torch.arange(len(deltas))
                sample["A"] = torch.stack(
                    [deltas[t:] @ decay[: len(deltas) - t] for t in range(len(deltas))]
                )
                sample |= {"V": values, "returns": sample["A"] + values}
        if a.baseline == "value":
            everything = torch.cat([sample["A"] for sample in samples])
            for sample in samples:
                sample["A"] = (sample["A"] - everything.mean()) / (everything.std() + 1e-6)
        for sample in samples if self.teacher else []:
            signal = self.run(self.teacher, sample)[0][-1] - sample["old"]
            sample["A"] = sample["A"] * (a.name != "distill") + a.teacher_coef * signal
            sample["teacher_kl"] = -signal
        return [s for s in samples if not (a.mask_truncated and s["c"].finish_reason == "length")]

    def token_losses(self, sample):
        a = self.config.algorithm
        log_p, entropy, hidden, gates = self.run(self.model, sample)
        engine = torch.cat([torch.tensor(b.logprobs[b.sampled]) for b in sample["c"].branches])
        loss = policy_loss(a, log_p, sample["old"], engine, sample["A"], gates)
        if a.importance_cap or a.importance_mask:
            loss = loss * importance_weights(a, sample["old"] - engine)
        if a.baseline == "value":
            values = self.value(hidden)
            near = sample["V"] + (values - sample["V"]).clamp(-a.value_clip, a.value_clip)
            loss = (
                loss
                + a.value_coef
                * torch.maximum((values - sample["returns"]) ** 2, (near - sample["returns"]) ** 2)
                / 2
            )
        else:
            d = sample["reference"] - log_p[-1]
            loss = loss + self.beta * (d**2 / 2 if a.kl_estimator == "k2" else d.exp() - d - 1)
        return loss - a.entropy_coef * entropy

    def step(self, groups):
        a = self.config.algorithm
        train = self.config.train
        samples = self.prepare(groups)
        losses = []
        for part in np.array_split(range(len(groups)), train.minibatches) * train.passes:
            terms = [self.token_losses(sample) for sample in samples if sample["group"] in part]
            loss = {
                "token_mean": torch.cat(terms).mean(),
                "sequence_mean": torch.stack([term.mean() for term in terms]).mean(),
                "constant": torch.cat(terms).sum()
                / (len(terms) * self.config.rollout.max_new_tokens),
            }[a.aggregation]
            self.adam.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.params.values(), train.max_grad_norm)
            self.adam.step()
            losses.append(loss.item())
        if a.kl_target:
            kl = statistics.mean((s["old"] - s["reference"]).sum().item() for s in samples)
            self.beta *= 1 + np.clip(kl / a.kl_target - 1, -0.2, 0.2) * len(samples) / a.kl_horizon
        return statistics.mean(losses)

    def state(self, part):
        tensors = {
            n: p if part == "params" else self.adam.state[p][part] for n, p in self.params.items()
        }
        return {name: x.detach().numpy() for name, x in tensors.items()}
