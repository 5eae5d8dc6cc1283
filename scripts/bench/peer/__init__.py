"""The PyTorch peer. It reads the same data set and weights, and imports no JAX."""

from typing import Any

import torch

from bench.peer.linear import DEVICE
from bench.peer.search import decoding
from bench.peer.train import training

__all__ = ["about", "captioning", "decoding", "extracting", "fine_tuning", "training"]


def extracting(*job: Any) -> Any:
    from bench.peer import extract  # the other works should not pay for transformers

    return extract.extracting(*job)


def captioning(*job: Any) -> Any:
    from bench.peer import pretrained

    return pretrained.captioning(*job)


def fine_tuning(*job: Any) -> Any:
    from bench.peer import pretrained

    return pretrained.fine_tuning(*job)


def about() -> dict[str, Any]:
    on_gpu = DEVICE.type == "cuda"
    return {
        "version": f"torch {torch.__version__}",
        "accelerator": torch.cuda.get_device_name() if on_gpu else None,
        "device_bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
    }
