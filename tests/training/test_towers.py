"""Vision towers in whole runs: on several hosts, and in a teacher."""

# ruff: noqa: F811
import shutil

import numpy as np
import pytest

from grpojax import Refusal
from tests import pictures, tiny
from tests.pictures import seeing  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.extra]


@pytest.fixture
def job(seeing, tmp_path):
    job = pictures.make_job(seeing("qwen3_vl"), tmp_path)
    job.edit(data={"max_prompt_tokens": 256}, train={"steps": 2, "epsilon": 1e-4})
    return job


@pytest.mark.parametrize("replicas", [1, 2])
def test_two_hosts_train_a_tower_as_one_does(job, replicas):
    job.edit(model={"freeze_vision": False})
    rows = [{"prompt": "What?", "image": f"{n}.png", "completion": str(n)} for n in range(6)]
    pictures.write_rows(job, rows)
    job.edit(algorithm={"name": "sft"}, rewards=[], rollout={"prompts_per_step": 3})
    tiny.train_pair(job, "pair", f"train.mesh.replica={replicas}")
    job.train()
    found, wanted = (job.arrays(name) for name in ("pair", "run"))
    assert np.abs(wanted["adam/mu/model.visual.patch_embed.proj.weight"]).max() > 0
    tiny.assert_close(found, wanted, 1e-3)


def test_two_hosts_start_again_where_they_have_compiled_before(seeing, tmp_path, monkeypatch):
    """This tower gathers weights both in its loop of layers and beside it."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "xla"))
    job = pictures.make_job(seeing("qwen3_5"), tmp_path)
    pictures.write_rows(job, [{"prompt": "What?", "image": "0.png", "completion": "0"}] * 2)
    job.edit(algorithm={"name": "sft"}, rewards=[], train={"steps": 1})
    for name in ("other", "run"):
        tiny.train_pair(job, name, "train.mesh.context=2")
    assert job.difference() is None


def test_a_teacher_with_the_policys_weights_sees_what_the_policy_sees(job, seeing):
    job.edit(algorithm={"name": "distill", "teacher": str(seeing("qwen3_vl"))})
    assert job.train(train__steps=1).metrics[0]["teacher_kl"] == pytest.approx(0, abs=1e-5)

    teacher = shutil.copytree(seeing("qwen3_vl"), job.folder / "teacher")
    tiny.edit_config(teacher, vision_config={"patch_size": 2})
    with pytest.raises(Refusal, match=r"teacher.*other patches"):
        job.train("other", algorithm__teacher=str(teacher))
