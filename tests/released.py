"""Describe the public interface, and the shipped models' outputs, as plain values.

`python tests/released.py FILE` writes the description of a new release. Never rewrite an old one.
"""

import inspect
import json
import sys
from pathlib import Path

import numpy as np
from typer.main import get_command

import mmcap
from mmcap.cli import app
from mmcap.config.effects import flatten
from mmcap.config.loading import from_keys, load_config, shipped_names

SENTENCES = [
    "Two dogs play in the snow.",
    "A woman in a red coat is reading a newspaper on a bench.",
    "Several children, some with umbrellas, wait for the bus.",
]
SEARCHES = {
    "default": {},
    "greedy": {"beam": 1},
    "blocked": {"beam": 4, "no_repeat": 1, "length_penalty": 0.5},
    "sampled": {"temperature": 0.9, "top_k": 20, "seed": 3},
}


def _parameters(function):
    return [
        {"name": one.name, "kind": one.kind.name, "default": repr(one.default)}
        for one in inspect.signature(function).parameters.values()
    ]


def functions():
    found = {name: getattr(mmcap, name) for name in mmcap.__all__}
    found = {name: x for name, x in found.items() if inspect.isfunction(x)}
    model = mmcap.load("captioner")
    found |= {"Model.caption": model.caption, "Model.describe": model.describe}
    return {name: _parameters(function) for name, function in found.items()}


def _options(command):
    return [
        {
            "flags": [*one.opts, *one.secondary_opts],
            "kind": one.param_type_name,
            "required": one.required,
            "multiple": one.multiple,
            "nargs": one.nargs,
            "default": None if one.required else one.default,
        }
        for one in command.params
    ]


def commands():
    program = get_command(app)
    return {name: _options(one) for name, one in {"": program, **program.commands}.items()}


def configs():
    """Each kind of model with all defaults, and each shipped config."""
    found = {k: from_keys({"model.kind": k}, k) for k in ("elliott", "mat", "translator")}
    found |= {k: load_config(k) for k in shipped_names() if not k.startswith("studies/")}
    return json.loads(json.dumps({name: flatten(config) for name, config in found.items()}))


def outputs():
    random, model = np.random.default_rng(0), mmcap.load("captioner")
    images = [
        {"image": random.normal(0, 2.4, 384), "objects": random.normal(0, 2, (count, 384))}
        for count in (3, 0, 7)
    ]
    found = {"languages": list(model.languages)}
    for name, options in SEARCHES.items():
        found[f"translate {name}"] = mmcap.translate(SENTENCES, **options)
        found[f"caption {name}"] = model.caption(images, **options)
    found["describe"] = model.describe(images, source=SENTENCES, n_best=2, attention=True)
    return found


if __name__ == "__main__":
    parts = {part.__name__: part() for part in (functions, commands, configs, outputs)}
    parts |= {"names": mmcap.__all__, "shipped": shipped_names()}
    lines = (f"{json.dumps(k)}: {json.dumps(x, ensure_ascii=False)}" for k, x in parts.items())
    with Path(sys.argv[1]).open("x", encoding="utf-8") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
