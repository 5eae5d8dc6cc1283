"""Tests run on two CPU devices, with strict rank promotion and shapes checked at run time.

With MMCAP_TEST_PLATFORM=cuda they run on the GPU, in full float32.
"""

import gc
import os
from importlib.metadata import version
from pathlib import Path

os.environ["JAX_PLATFORMS"] = os.environ.get("MMCAP_TEST_PLATFORM", "cpu")
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
# Tiny models spend their time compiling, and two test processes already fill two cores.
# With MMCAP_TEST_OPTIMISED=1 they compile as users do.
if os.environ.get("MMCAP_TEST_OPTIMISED"):
    os.environ |= {"JAX_NUM_CPU_DEVICES": "2", "XLA_FLAGS": ""}
elif os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"
    os.environ["XLA_FLAGS"] = (
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
        "--xla_cpu_parallel_codegen_split_count=1"
    )
    if version("jaxlib").startswith("0.10."):  # later ones abort on this flag
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
else:
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "float32"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache/xla")

import jax
import pytest
from helpers import SIZES, TINY
from hypothesis import settings

import mmcap
from mmcap.cli.demo_run import write_scenes

mmcap.configure()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # at the default, collecting JAX's traces takes a twentieth of the time


@pytest.fixture(scope="module", autouse=True)
def _free_compiled_programs():
    """They would add up to 9 GB in each process."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture(scope="session")
def real():
    if "MMCAP_DATA" not in os.environ:
        pytest.skip("set MMCAP_DATA to the folder with Flickr8k, Multi30K and COCO")
    return Path(os.environ["MMCAP_DATA"])


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, SIZES)
    return folder


@pytest.fixture(scope="session")
def data(scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("data")
    mmcap.prepare("multi30k", scenes, out, features=scenes, objects=scenes / "objects.npz")
    return out


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """Give the folder of a small run of a shipped config, trained once. Do not change it."""
    root = tmp_path_factory.mktemp("runs")

    def run(config):
        if not (root / config).exists():
            mmcap.train(config, data, root / config, TINY | {"data.target": "de"})
        return root / config

    return run
