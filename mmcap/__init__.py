"""Multilingual and attentive image description in JAX.

The public API is the names in `__all__`, here and in `mmcap.data`, `mmcap.models`, `mmcap.decoding`
and `mmcap.metrics`. All other modules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmcap.base.errors import MmcapError
from mmcap.base.version import __version__

if TYPE_CHECKING:
    from mmcap import data, decoding, metrics, models
    from mmcap.base.process import configure
    from mmcap.evaluation.evaluate import evaluate
    from mmcap.evaluation.match import match
    from mmcap.evaluation.score import score
    from mmcap.experiments.ablate import ablate
    from mmcap.experiments.compare import compare
    from mmcap.experiments.demo import demo
    from mmcap.experiments.doctor import doctor
    from mmcap.inference.caption import caption
    from mmcap.inference.export import export
    from mmcap.inference.generate import generate
    from mmcap.inference.load import Model, load
    from mmcap.inference.logprob import logprob
    from mmcap.inference.translate import translate
    from mmcap.ingest.prepare import prepare
    from mmcap.ingest.to_tfds import to_tfds
    from mmcap.reports.report import report
    from mmcap.runs.inspect import inspect
    from mmcap.runs.pack import average, pack
    from mmcap.runs.remember import remember
    from mmcap.training.callbacks import Callback
    from mmcap.training.train import train
    from mmcap.vision.embed import embed
    from mmcap.vision.extract import extract

__all__ = [
    "Callback",
    "MmcapError",
    "Model",
    "__version__",
    "ablate",
    "average",
    "caption",
    "compare",
    "configure",
    "data",
    "decoding",
    "demo",
    "doctor",
    "embed",
    "evaluate",
    "export",
    "extract",
    "generate",
    "inspect",
    "load",
    "logprob",
    "match",
    "metrics",
    "models",
    "pack",
    "prepare",
    "remember",
    "report",
    "score",
    "to_tfds",
    "train",
    "translate",
]

# These are imported on first use, since JAX takes seconds to load.
_PACKAGES = ("data", "decoding", "metrics", "models")
_HOMES = {
    "Callback": "training.callbacks",
    "Model": "inference.load",
    "ablate": "experiments.ablate",
    "average": "runs.pack",
    "caption": "inference.caption",
    "compare": "experiments.compare",
    "configure": "base.process",
    "demo": "experiments.demo",
    "doctor": "experiments.doctor",
    "embed": "vision.embed",
    "evaluate": "evaluation.evaluate",
    "export": "inference.export",
    "extract": "vision.extract",
    "generate": "inference.generate",
    "inspect": "runs.inspect",
    "load": "inference.load",
    "logprob": "inference.logprob",
    "match": "evaluation.match",
    "pack": "runs.pack",
    "prepare": "ingest.prepare",
    "remember": "runs.remember",
    "report": "reports.report",
    "score": "evaluation.score",
    "to_tfds": "ingest.to_tfds",
    "train": "training.train",
    "translate": "inference.translate",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return import_module(f"mmcap.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'mmcap' has no attribute {name!r}")
        return getattr(import_module(f"mmcap.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
