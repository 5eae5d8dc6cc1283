"""Multilingual and attentive image description in JAX.

The names in `__all__` are the public API. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmcap.base.errors import MmcapError
from mmcap.base.version import __version__

if TYPE_CHECKING:
    from mmcap.evaluation.evaluate import evaluate
    from mmcap.evaluation.score import score
    from mmcap.experiments.ablate import ablate
    from mmcap.experiments.demo import demo
    from mmcap.inference.caption import caption
    from mmcap.inference.export import export
    from mmcap.inference.generate import generate
    from mmcap.inference.load import load
    from mmcap.inference.logprob import logprob
    from mmcap.inference.translate import translate
    from mmcap.ingest.prepare import prepare
    from mmcap.ingest.to_tfds import to_tfds
    from mmcap.reports.report import report
    from mmcap.runs.inspect import inspect
    from mmcap.training.train import train
    from mmcap.vision.extract import extract

__all__ = [
    "MmcapError",
    "__version__",
    "ablate",
    "caption",
    "demo",
    "evaluate",
    "export",
    "extract",
    "generate",
    "inspect",
    "load",
    "logprob",
    "prepare",
    "report",
    "score",
    "to_tfds",
    "train",
    "translate",
]

# Imported on first use, since JAX takes seconds to load.
_HOMES = {
    "ablate": "experiments",
    "demo": "experiments",
    "evaluate": "evaluation",
    "export": "inference",
    "generate": "inference",
    "inspect": "runs",
    "logprob": "inference",
    "prepare": "ingest",
    "score": "evaluation",
    "to_tfds": "ingest",
    "caption": "inference",
    "extract": "vision",
    "load": "inference",
    "report": "reports",
    "train": "training",
    "translate": "inference",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'mmcap' has no attribute {name!r}")
        return getattr(import_module(f"mmcap.{_HOMES[name]}.{name}"), name)


def __dir__() -> list[str]:
    return __all__
