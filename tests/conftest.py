import gc
import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
if not os.environ.get("GRPOJAX_TEST_GPU"):
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["JAX_NUM_CPU_DEVICES"] = "8"
    # On small models, compiling takes longest. The wheel's tests and SmolLM2's compile as usual.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"
    os.environ["TORCH_COMPILE_DISABLE"] = "1"  # Or each start of vLLM compiles its sampler in C++.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Tests share a GPU with the runs they start.
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(ROOT / ".pytest_cache" / "xla")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["PJRT_NPROC"] = "2"
os.environ["OMP_NUM_THREADS"] = "1"  # torch's threads spin, and beside other tests take minutes.
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
# No test may find the user's cloud credentials or cluster, or ask a metadata server for some.
for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "KUBE"))]:
    del os.environ[name]
os.environ |= dict.fromkeys(["AWS_EC2_METADATA_DISABLED", "GOOGLE_SKIP_SIGNATURE"], "true")
os.environ |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
os.environ |= {"BOTO_CONFIG": os.devnull, "GOOGLE_BEARER_TOKEN": "none"}

import jax  # noqa: E402  (It reads the settings above.)

from tests import cudnn_stand_in, s3, tiny  # noqa: E402

cudnn_stand_in.install()
gc.set_threshold(100_000)  # Tracing makes many objects, and each search visits every library's.


def mapped_regions():
    return Path("/proc/self/maps").read_bytes().count(b"\n")


@pytest.fixture(autouse=True)
def room_for_compiled_code():
    """Each compiled program maps memory, and past vm.max_map_count (65,530) the process dies."""
    if sys.platform == "linux" and mapped_regions() > 25_000:
        jax.clear_caches()
        gc.collect()


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def data_folder():
    if not os.environ.get("GRPOJAX_DATA"):
        unavailable("GRPOJAX_DATA does not name the folder with gsm8k/ and verl/")
    return Path(os.environ["GRPOJAX_DATA"]).absolute()


@pytest.fixture(scope="session")
def vllm_python():
    python = Path(os.environ.get("GRPOJAX_VLLM_PYTHON", ROOT / ".venv-vllm/bin/python"))
    if not python.exists():
        unavailable("real vLLM is missing: run `make .venv-vllm`")
    return str(python)


@pytest.fixture(scope="session")
def verl_python():
    if not (python := ROOT / ".venv-verl/bin/python").exists():
        unavailable("real verl is missing: run `make .venv-verl`")
    return python


@pytest.fixture
def vllm(vllm_python):
    """Give the keys for a small model on vLLM, which takes seconds to clear its usual cache."""
    keys = {"engine": "vllm", "python": vllm_python, "vllm": {"kv_cache_memory_bytes": 2**26}}
    return {f"rollout__{name}": value for name, value in keys.items()}


@pytest.fixture(scope="session")
def installed():
    """Give the `bin` folder of the environment that has the built wheel, unpinned."""
    if not (ROOT / ".venv-wheel/bin/grpojax").exists():
        unavailable("the built wheel is not installed: run `make .venv-wheel`")
    return ROOT / ".venv-wheel/bin"


@pytest.fixture(scope="session")
def browser_path():
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
    return found or unavailable("there is no Chromium on PATH")


@pytest.fixture(scope="session")
def weed():
    found = shutil.which("weed", path=f"{ROOT}/.venv-s3/bin{os.pathsep}{os.environ['PATH']}")
    return found or unavailable("SeaweedFS's `weed` is neither in .venv-s3/bin nor on PATH")


@pytest.fixture(scope="session")
def s3_server(weed, tmp_path_factory):
    with s3.server(weed, tmp_path_factory.mktemp("s3")) as environment:
        yield environment


@pytest.fixture
def bucket(s3_server, monkeypatch, tmp_path):
    """Give the URL of a new bucket, on a host whose cache is empty."""
    for name, value in (s3_server | {"XDG_CACHE_HOME": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    return s3.new_bucket(s3_server)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Give the folder of a small random model, made once for each family and settings."""
    made = {}

    def get(family="llama", **settings):
        key = repr((family, settings))
        if key not in made:
            made[key] = tiny.save_model(tmp_path_factory.mktemp(family), family, **settings)
        return made[key]

    return get


@pytest.fixture
def job(models, tmp_path):
    return tiny.Job(models(), tmp_path)


def pytest_terminal_summary(terminalreporter):
    """Under `make test-gpu`, end with a table to paste into a bug report."""
    if not os.environ.get("GRPOJAX_TEST_GPU"):
        return
    write, stats = terminalreporter.write_line, terminalreporter.stats
    write(f"\njax {jax.__version__} on {jax.device_count()} × {jax.devices()[0].device_kind}\n")
    write("| Test | Result | Seconds | Figures |\n| --- | --- | --- | --- |")
    for result in ("passed", "failed", "error", "skipped"):
        for report in stats.get(result, []):
            figures = ", ".join(f"{name}: {value}" for name, value in report.user_properties)
            write(f"| {report.head_line} | {result} | {report.duration:.0f} | {figures} |")


def pytest_collection_modifyitems(config, items):
    if os.environ.get("GRPOJAX_TEST_GPU") and jax.default_backend() != "gpu":
        raise pytest.UsageError("JAX sees no GPU, so there is nothing to test.")
    for item in items:
        if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
            item.add_marker(pytest.mark.skip(reason="needs a GPU: run `make test-gpu` on one"))
        if item.get_closest_marker("extra") and not config.getoption("--extra"):
            item.add_marker(pytest.mark.skip(reason="takes long: add --extra"))


def pytest_addoption(parser):
    parser.addoption("--extra", action="store_true", help="also run the tests marked `extra`")
    parser.addoption("--ppo-rows", type=int, default=9, help="900 is the full 36-layer PPO run")
