"""Multilingual and attentive image description in JAX.

The public API is the names in `__all__`, here and in `mmcap.data`, `mmcap.models`, `mmcap.decoding`
and `mmcap.metrics`. All other modules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmcap.io.errors import MmcapError
from mmcap.version import __version__

if TYPE_CHECKING:
    from mmcap import data, decoding, metrics, models
    from mmcap.cli.demo_run import demo
    from mmcap.cli.self_check import doctor
    from mmcap.distributed.process import configure
    from mmcap.inference.caption import caption
    from mmcap.inference.embed import embed
    from mmcap.inference.export import export
    from mmcap.inference.extract import extract
    from mmcap.inference.inspect import inspect
    from mmcap.inference.match import match
    from mmcap.inference.model import Model, load
    from mmcap.inference.pack import average, merge, pack, remember
    from mmcap.inference.splits import evaluate, generate, logprob
    from mmcap.inference.translate import translate
    from mmcap.ingest.prepare import prepare
    from mmcap.ingest.tfds import to_tfds
    from mmcap.metrics.files import score
    from mmcap.studies.ablate import ablate
    from mmcap.studies.compare import compare
    from mmcap.studies.report.report import report
    from mmcap.training.callbacks import Callback
    from mmcap.training.train import train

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
    "merge",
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
    "Model": "inference.model",
    "ablate": "studies.ablate",
    "average": "inference.pack",
    "caption": "inference.caption",
    "compare": "studies.compare",
    "configure": "distributed.process",
    "demo": "cli.demo_run",
    "doctor": "cli.self_check",
    "embed": "inference.embed",
    "evaluate": "inference.splits",
    "export": "inference.export",
    "extract": "inference.extract",
    "generate": "inference.splits",
    "inspect": "inference.inspect",
    "load": "inference.model",
    "logprob": "inference.splits",
    "match": "inference.match",
    "merge": "inference.pack",
    "pack": "inference.pack",
    "prepare": "ingest.prepare",
    "remember": "inference.pack",
    "report": "studies.report.report",
    "score": "metrics.files",
    "to_tfds": "ingest.tfds",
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
