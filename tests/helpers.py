import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

from mmcap.cli import app
from mmcap.config.loading import load_config
from mmcap.inference.inputs import inputs_for, resolve_task
from mmcap.models.base import build_model, initial_params
from mmcap.runs.run import Run

ROOT = Path(__file__).parents[1]
SIZES = {"train": 600, "val": 20, "test": 21}
TINY = {
    "model.hidden": 32,
    "model.dropout": 0.1,
    "train.batch_size": 25,
    "train.learning_rate": 0.02,
    "train.max_epochs": 5,
    "train.loader": "plain",
    "decode.beam": 1,
    "decode.max_length": 12,
}
WORDS = 9

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="needs Java on the PATH")


def as_arguments(overrides):
    return [f"{key}={value}" for key, value in overrides.items()]


def invoke(*arguments):
    """Run a command in this process, and return what it prints on stdout."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def command(*arguments):
    return [sys.executable, "-m", "mmcap", *map(str, arguments)]


def spawn(*arguments, **environment):
    """Run a command in a process of its own."""
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, env=os.environ | environment
    )


def metrics_of(run):
    """The lines of metrics.jsonl without their timings."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if not k.endswith("seconds")} for line in lines]


def last_state(folder):
    checkpoints = Run(folder).checkpoints
    return checkpoints.params(checkpoints.history()[-1]["step"])


def own_inputs(model, split):
    """A split's inputs for the model's usual task."""
    return inputs_for(model, split, resolve_task(model.config, split))


def raw(features, scaling):
    """What a batch's features were before they were centred and scaled."""
    return np.float32(features * scaling.scale + np.array(scaling.centre or 0))


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def random_model(name, *overrides, image_width=5, words=WORDS):
    """A shipped model, small, with every parameter random, and a batch for it."""
    config = load_config(
        name, ["model.hidden=8" if "trans" in name else "model.hidden=6", *overrides]
    )
    config = replace(config, data=replace(config.data, more_targets=("de",)))
    widths = {"image": image_width, "objects": 5, "source_vector": 4}
    model = build_model(config, words)
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.normal(0, 0.7, shape).astype(np.float32)

    shapes = jax.eval_shape(partial(initial_params, model, widths), jax.random.key(0))
    params = jax.tree.map(lambda leaf: jax.numpy.asarray(normal(*leaf.shape)), shapes)
    targets = random.integers(2, words, (4, 5), dtype=np.int32)
    batch = {
        "image": normal(4, image_width),
        "objects": normal(4, 3, 5),
        "object_count": np.array([3, 0, 1, 2], np.int32),
        "source_vector": normal(4, 4),
        "source": np.int32([[4, 6, 5, 2], [2, 0, 0, 0], [5, 2, 0, 0], [6, 3, 2, 0]]),
        "language": np.int32([0, 1, 1, 0]),
        "tokens": np.hstack([np.ones((4, 1), np.int32), targets[:, :-1]]),
        "targets": targets,
        "weights": (np.arange(5) < np.array([[5], [2], [0], [4]])).astype(np.float32),
    }
    return model, params, batch


@partial(jax.jit, static_argnums=0)
def losses_of(model, params, batch):
    return model.apply({"params": params}, batch, method="token_losses")


def by_position(*rows):
    """A step function whose logits depend on the position alone."""

    def step(state, tokens, position, images):
        logits = jnp.array(rows, jnp.float32)[jnp.minimum(position, len(rows) - 1)]
        return jnp.repeat(logits[:, None], tokens.shape[1], axis=1), state

    return step, jnp.zeros(1)


def cosines(a, b):
    a, b = (np.float64(x) / np.linalg.norm(np.float64(x), axis=1, keepdims=True) for x in (a, b))
    return (a * b).sum(axis=1)


def fake_java(folder, body):
    program = folder / "my env/java"
    program.parent.mkdir()
    program.write_text(f"#!{sys.executable}\nimport json, sys\n{body}\n")
    program.chmod(0o755)
    return str(program)


STAND_IN_SPICE = """
if "-version" in sys.argv:
    print('openjdk version "{}"', file=sys.stderr)
    sys.exit()
images = json.load(open(sys.argv[sys.argv.index("edu.anu.spice.SpiceScorer") + 1]))
found = [dict(image_id=i["image_id"], scores=dict(All=dict(f=len(i["refs"]) / 10))) for i in images]
json.dump(found[::-1], open(sys.argv[sys.argv.index("-out") + 1], "w"))
"""
