"""Credit goes by episode, however many branches one has."""

import json
from dataclasses import replace
from datetime import date

import numpy as np
import pytest

from grpojax.algorithms import ALGORITHMS
from grpojax.algorithms.settings import loss_of, minibatches_of
from grpojax.chat.tokenizer import Tokenizer
from grpojax.config.loading import load
from grpojax.config.presets import PRESETS
from grpojax.config.sections import DataConfig
from grpojax.learner.packing import Shapes, pack
from grpojax.learner.scoring import TokenScores
from grpojax.records.sample_lines import groups_in, sample_lines
from grpojax.types import Branch, Episode, Group, Prompt, Row, Score, Transcript
from tests import tiny
from tests.parts import MAX_NEW, make_groups

PLAYED = Transcript([])


def branch(prompt, ids, sampled, turns):
    """`turns` maps each turn's number in the episode to its end."""
    tokens = Branch.given(prompt, ids, sampled)
    return replace(tokens, turn_numbers=tuple(turns), turn_ends=tuple(turns.values()))


# In the tiny tokenizer, 14 is "a". The parent says a b, its sub-agent x, and the parent d.
PARENT = branch([1, 5], [14, 15, 1, 17], [1, 1, 0, 1], {0: 2, 2: 4})
HELPER = branch([1, 6], [15, 37], [0, 1], {1: 2})
FORKED = Episode((PARENT, HELPER), text="abd", score=Score(1.0), transcript=PLAYED)
PLAIN = Episode((Branch.given([1, 5], [18]),), text="e", score=Score(0.0))
GROUP = Group(0, Prompt(Row("", "", "?", None, {}), "1?", np.int32([1, 5])), (FORKED, PLAIN))


def algorithm_of(forward, shape, **algorithm):
    rollout = dict(zip(("prompts_per_step", "group_size", "max_new_tokens"), shape, strict=True))
    base = {"model": {"name": "m"}, "data": {"train": "d"}, "rewards": ["length"]}
    config = load(base, {"rollout": rollout, "algorithm": {"importance_cap": None} | algorithm})
    return ALGORITHMS[config.algorithm.baseline](config, forward)


def credit_under(**algorithm):
    def forward(samples, model="policy"):
        return [TokenScores(*np.zeros((2, len(one.ids)), np.float32)) for one in samples]

    keys = {"scale": "none", "kl_coef": 0} | algorithm
    return algorithm_of(forward, (1, 2, 4), **keys).credit([GROUP])


def test_an_episode_counts_once_in_its_groups_baseline():
    credit = credit_under(name="grpo")
    assert [(s.episode, s.prefix[1]) for s in credit.samples] == [(0, 5), (0, 6), (1, 5)]
    assert [s.advantages.tolist() for s in credit.samples] == [[0.5] * 4, [0.5] * 2, [-0.5]]
    assert credit.advantages == [0.5, -0.5]


def test_a_return_is_discounted_back_through_the_turns_in_their_order():
    credit = credit_under(name="ppo", gamma=0.5, lam=1)
    assert [s.returns.tolist() for s in credit.samples] == [[1 / 8, 1 / 4, 0, 1], [0, 1 / 2], [0]]
    assert credit.advantages == [1 / 8, 0]


def test_the_overlong_penalty_goes_by_the_longest_branch():
    assert credit_under(overlong_buffer=2, overlong_penalty=0.5).advantages == [0.25, -0.25]


def test_a_users_advantages_by_token_are_dealt_to_the_branches(tmp_path):
    own = "def places(completion_mask): return completion_mask.cumsum(axis=1)"
    (tmp_path / "own.py").write_text(own)
    samples = credit_under(advantage=f"{tmp_path}/own.py:places").samples
    assert [s.advantages[s.trained].tolist() for s in samples] == [[1, 2, 3], [4], [1]]


def test_a_groups_prompt_is_computed_once_among_branches_with_others():
    [(_, batch)] = pack(credit_under().samples, Shapes(1, (64,)))
    assert batch.tokens[0].tolist().count(5) == batch.tokens[0].tolist().count(6) == 1


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"sft", "dpo", "reward_model"}))
def test_no_algorithm_credits_a_token_otherwise_when_its_episode_is_cut_into_branches(name):
    def forward(samples, model="policy"):
        """Score each token by all that it follows."""
        read = (np.append(s.prefix, s.ids).cumsum()[len(s.prefix) :] for s in samples)
        return [TokenScores(*np.float32([-((x + len(model)) % 7), x % 5]) / 7) for x in read]

    def cut(episode):
        """The second branch is shown what the first one sampled."""
        [whole], length = episode.branches, len(episode.ids)
        if length < 4:
            return episode
        first = branch(whole.prompt.ids, whole.ids[:3], None, {0: 3})
        second = branch(whole.prompt.ids, whole.ids, np.arange(length) >= 3, {1: length})
        return replace(episode, branches=(first, second), transcript=PLAYED)

    def credited(groups):
        teacher = {"teacher": "t"} if name == "distill" else {}
        algorithm = algorithm_of(forward, (3, 4, MAX_NEW), name=name, **teacher)
        credit, config = algorithm.credit(groups), algorithm.config
        samples, *_ = minibatches_of(config).of(credit.samples, loss_of(config), forward)
        found = {"samples": len(samples), **algorithm.observe(credit, {"kl": 0.5})}
        for field in ("weights", "advantages", "returns", "reference_logprobs", "teacher_logprobs"):
            if getattr(samples[0], field) is not None:
                own = [(getattr(s, field) * s.trained)[s.trained] for s in samples]
                found[field] = np.concatenate(own).tolist()
        return found | {"logged": credit.advantages, "next_kl_coef": algorithm.kl_coef}

    whole = credited(make_groups())
    parted = credited([replace(g, episodes=tuple(map(cut, g.episodes))) for g in make_groups()])
    assert parted.pop("samples") > whole.pop("samples") == 12
    assert parted == whole


def test_each_branch_is_a_line_with_its_own_texts_and_its_episodes_reward(tmp_path):
    tiny.save_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path, DataConfig(train=None), date.today())
    lines = list(map(json.loads, sample_lines([GROUP], [0.5, -0.5], tokenizer).splitlines()))
    fields = "episode", "branch", "prompt", "completion", "length", "reward", "advantage"
    assert [[line[field] for field in fields] for line in lines] == [
        [0, 0, "1?", "abd", 4, 1, 0.5],
        [0, 1, "<|im_start|>2", "bx", 2, 1, 0.5],
        [1, 0, "1?", "e", 1, 0, -0.5],
    ]
    assert lines[0]["pieces"] == [[True, "ab"], [False, "<|im_start|>"], [True, "d"]]
    [read] = groups_in(lines, "samples")
    assert [(e.text, e.last_branch.ids.tolist(), e.own_tokens) for e in read.episodes] == [
        ("abd", [14, 15, 1, 17], 4),
        ("e", [18], 1),
    ]
