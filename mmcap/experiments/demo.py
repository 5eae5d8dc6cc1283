"""The whole job in small: prepare generated scenes, train both papers' models, and score them."""

from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mmcap.base.arguments import checked
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, read_utf8_json
from mmcap.base.process import configure
from mmcap.base.writing import is_vacant
from mmcap.data.store import Store
from mmcap.evaluation.evaluate import evaluate
from mmcap.experiments.scenes import write_scenes
from mmcap.ingest.prepare import prepare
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
