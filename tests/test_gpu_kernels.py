"""Our kernels interpreted, and the compiler's counts for H100s. Both need the wheel's JAX."""

import json
import subprocess

import pytest

from benchmarks.model import RECIPES
from grpojax.config.loading import RECIPES as RECIPE_FOLDER
from tests.conftest import ROOT
from tests.tiny import users_environment

pytestmark = pytest.mark.slow


@pytest.fixture
def python(installed, tmp_path):
    def run(*words, **variables):
        done = subprocess.run(
            [installed / "python", "-m", *words],
            cwd=ROOT,
            env=users_environment(tmp_path) | variables,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_interpreted_they_match_the_definitions(python):
    words = "--noconftest", "-p", "no:cacheprovider", "tests/interpreted.py"
    python("pytest", *words, JAX_DISABLE_MOST_OPTIMIZATIONS="1")


def test_a_layer_of_experts_moves_little_and_has_no_loop(python):
    found = json.loads(python("benchmarks.experts"))
    assert found["bytes"] <= 20e9 and found["kernels"] <= 50 and found["loop_tests"] == 0
    # One of the six products is computed again, and padding adds up to an eighth.
    assert 1 < found["operations"] <= 1.4


@pytest.mark.parametrize(
    ("recipe", "kernels", "loop_tests", "terabytes", "exposed", "mfu"),
    [
        ("dapo_8gpu", 7_000, 670, 1.25, 0.15, 0.47),
        ("qwen3_5_8gpu", 9_000, 165, 2.15, 0.15, 0.39),
        pytest.param("qwen3_moe_16gpu", 12_500, 900, 1.7, 0.35, 0.27, marks=pytest.mark.extra),
    ],
)
def test_a_recipes_counts_stay_under_their_ceilings(
    python, recipe, kernels, loop_tests, terabytes, exposed, mfu
):
    found = json.loads(python("benchmarks.model", "--json", "--recipes", recipe))[recipe]
    print(found)
    assert 0 < found["kernels"] <= kernels and 0 < found["loop_tests"] <= loop_tests
    assert 0 < found["bytes"] <= terabytes * 1e12 and 0 < found["exposed_collectives"] <= exposed
    assert mfu <= found["mfu"] < 700 / 989  # No more than the model's rate for products.


def test_every_gpu_recipe_is_modelled():
    recipes = {path.stem for path in RECIPE_FOLDER.glob("*.yaml")}
    assert set(RECIPES) == {
        name for name in recipes if "gpu" in name or name.startswith(("ouro", "qwen"))
    }
