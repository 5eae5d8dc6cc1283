"""The released models write what they wrote.

`runs/test_frozen.py` opens the files that the releases stored, and `test_manual.py` runs their
manuals' examples.
"""

import json

import jax
import numpy as np
import pytest
from helpers import ROOT

import mmcap

RELEASES = ROOT / "tests/frozen/releases"
SENTENCES = [
    "Two dogs play in the snow.",
    "A woman in a red coat is reading a newspaper on a bench.",
    "Several children, some with umbrellas, wait for the bus.",
]
SEARCHES = {
    "default": {},
    "greedy": {"beam": 1},
    "blocked": {"beam": 4, "no_repeat": 1, "length_penalty": 0.5},
}


def test_the_released_models_write_what_they_wrote():
    random, model = np.random.default_rng(0), mmcap.load("captioner")
    images = [
        {"image": random.normal(0, 2.4, 384), "objects": random.normal(0, 2, (count, 384))}
        for count in (3, 0, 7)
    ]
    found = {"languages": list(model.languages)}
    for name, options in SEARCHES.items():
        found[f"translate {name}"] = mmcap.translate(SENTENCES, model="translator-en-de", **options)
        found[f"caption {name}"] = model.caption(images, **options)
    found["describe"] = model.describe(images, source=SENTENCES, n_best=2, attention=True)

    def compare(old, new):
        assert new == (pytest.approx(old, abs=1e-4) if isinstance(old, float) else old)

    released = json.loads((RELEASES / "0.1.0.json").read_text(encoding="utf-8"))
    found["describe"] = [
        {key: ours[key] for key in theirs}
        for theirs, ours in zip(released["describe"], found["describe"], strict=True)
    ]
    jax.tree.map(compare, released, found)
