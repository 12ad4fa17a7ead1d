"""Episodes of several turns, through the real engine, learner and records."""

import numpy as np
import pytest

from grpojax.algorithms.algorithm import Algorithm
from grpojax.rollout import driver
from tests import naive

REPLY = "<|im_start|>uok<|im_end|><|im_start|>a"


class OneReply:
    def __init__(self, row):
        self.replies = [[{"role": "user", "content": "ok"}]]

    def step(self, message):
        assert message["role"] == "assistant"
        return self.replies.pop() if self.replies else None


@pytest.fixture
def episodes(monkeypatch):
    seen, credit = [], Algorithm.credit

    def spy(self, groups):
        seen.extend((group.prompt, c) for group in groups for c in group.completions)
        return credit(self, groups)

    monkeypatch.setattr(driver, "SingleTurn", OneReply)
    monkeypatch.setattr(Algorithm, "credit", spy)
    return seen


def test_a_reply_is_context_for_the_next_turn_and_is_not_sampled(job, models, episodes):
    from transformers import AutoTokenizer

    keys = {"train__steps": 1, "rollout": {"max_new_tokens": 60, "group_size": 8}}
    [metrics] = job.train(**keys).metrics
    assert metrics["sampling/logprob_gap"] < 1e-4
    model, tokenizer, whole = naive.load(models()), AutoTokenizer.from_pretrained(models()), 0
    for prompt, completion in episodes:
        ids, sampled = completion.ids, completion.sampled
        wanted = naive.logprobs(model, [(prompt.ids, ids)])
        np.testing.assert_allclose(completion.logprobs[sampled], wanted[sampled], atol=1e-4)
        assert len(ids) == 60 if completion.finish_reason == "length" else len(ids) <= 60
        if completion.finish_reason == "stop":
            is_closed = ids[sampled.argmin() - 1] == 2
            assert tokenizer.decode(ids[~sampled]) == "<|im_end|>" * (not is_closed) + REPLY
            whole += 1
    assert 0 < whole < len(episodes)
    job.train("other", **keys)
    assert job.difference() is None
