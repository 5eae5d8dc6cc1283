"""The whole job in small: prepare generated scenes, train both papers' models, and score them."""

from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from mmcap.data.store import Store
from mmcap.distributed.process import configure
from mmcap.inference.splits import evaluate
from mmcap.ingest.prepare import prepare
from mmcap.io.errors import MmcapError
from mmcap.io.files import PathLike, read_utf8_json
from mmcap.io.validation import checked
from mmcap.io.writing import is_vacant, write_text
from mmcap.training.train import train

_SIZES = {"train": 1600, "val": 64, "test": 64}
_SMALL = {
    "model.hidden": 64,
    "model.dropout": 0.0,
    "train.batch_size": 32,
    "train.learning_rate": 0.01,
    "train.max_epochs": 6,
    "train.buckets": [[3, 11]],
    "decode.beam": 1,
}
_MODELS = {"elliott/mlm": "en", "mat/mat_adam": "de"}
_SAMPLES = 3


def _try(config: str, lang: str, folder: Path) -> dict[str, Any]:
    run = folder / config.split("/")[1]
    train(config, folder / "data", run, _SMALL | {"data.target": lang})
    scores = evaluate(run, "test", out=run / "captions-test.json")
    references = Store(folder / "data").split("test").captions(lang)
    samples = [
        result | {"reference": texts[0]}
        for result, texts in zip(
            read_utf8_json(run / "captions-test.json"), references[:_SAMPLES], strict=False
        )
    ]
    return {"config": config, "lang": lang, "scores": scores, "samples": samples}


@checked
def demo(out: PathLike | None = None) -> list[dict[str, Any]]:
    """Train both papers' models on generated scenes. This calls `mmcap.configure`.

    Args:
        out: A folder to keep the scenes, the data set and the runs in.

    Returns:
        For each model, its "config", "lang", test "scores" and a few "samples".

    >>> [model["config"] for model in demo()]  # doctest: +SKIP
    ['elliott/mlm', 'mat/mat_adam']
    """
    configure()
    if out is not None and not is_vacant(Path(out)):
        raise MmcapError(f"{out} exists. Choose another --out.")
    with TemporaryDirectory() if out is None else nullcontext(out) as name:
        folder = Path(name)
        scenes = folder / "scenes"
        write_scenes(scenes, _SIZES)
        prepare(
            "multi30k", scenes, folder / "data", features=scenes, objects=scenes / "objects.npz"
        )
        return [_try(config, lang, folder) for config, lang in _MODELS.items()]


_ANIMALS = {"dog": "Hund", "bird": "Vogel", "bear": "Bär", "fox": "Fuchs", "frog": "Frosch"}
_COLOURS = {"black": "schwarzer", "white": "weißer", "brown": "brauner", "green": "grüner"}
_ACTIONS = {"runs": "läuft", "sleeps": "schläft", "sits": "sitzt", "plays": "spielt"}
_PLACES = {
    "in the snow": "im Schnee",
    "on the beach": "am Strand",
    "in the park": "im Park",
    "by a lake": "an einem See",
}
_THINGS = {"": "", " with a ball": " mit einem Ball", " with a stick": " mit einem Stock"}
_PARTS = (_COLOURS, _ANIMALS, _ACTIONS, _PLACES, _THINGS)
_WIDTH = 32
_NOISE = 0.3


def _caption(scene: np.ndarray, lang: str) -> str:
    words = [
        list(part if lang == "en" else part.values())[n]
        for part, n in zip(_PARTS, scene, strict=True)
    ]
    return "{} {} {} {} {}{}.".format("A" if lang == "en" else "Ein", *words)


def write_scenes(folder: Path, sizes: dict[str, int], seed: int = 0) -> None:
    """Write `task1/`, `features.npy`, `images.txt` and `objects.npz`, with `sizes` images a split.

    Each part of a scene has a random direction, and the image vector is their noisy sum. The
    animal is an object, and so is the thing beside it if there is one.
    """
    random, count = np.random.default_rng(seed), sum(sizes.values())
    scenes = np.stack([random.integers(len(part), size=count) for part in _PARTS], axis=1)
    parts = np.stack(
        [random.normal(size=(len(part), _WIDTH))[scenes[:, n]] for n, part in enumerate(_PARTS)]
    )
    names = np.array([f"scene{number:05}.jpg" for number in range(count)])
    for split, rows in zip(
        sizes, np.split(np.arange(count), np.cumsum([*sizes.values()])), strict=False
    ):
        write_text(folder / "task1/image_splits" / f"{split}.txt", "\n".join(names[rows]) + "\n")
        for lang in ("en", "de"):
            lines = "".join(_caption(scene, lang) + "\n" for scene in scenes[rows])
            write_text(folder / "task1/raw" / f"{split}.{lang}", lines)

    def noisy(vectors: np.ndarray) -> np.ndarray:
        return (vectors + random.normal(scale=_NOISE, size=vectors.shape)).astype(np.float32)

    write_text(folder / "images.txt", "\n".join(names) + "\n")
    np.save(folder / "features.npy", noisy(parts.sum(axis=0)))
    has_thing = scenes[:, -1] > 0
    owners = np.concatenate([names, names[has_thing]])
    corners = random.uniform(0, 0.5, (len(owners), 2))
    np.savez(
        folder / "objects.npz",
        image_id=owners,
        features=noisy(np.concatenate([parts[:3].sum(axis=0), parts[-1][has_thing]])),
        boxes=np.hstack([corners, corners + random.uniform(0.1, 0.5, corners.shape)]),
        scores=random.uniform(0.6, 1, len(owners)),
    )
