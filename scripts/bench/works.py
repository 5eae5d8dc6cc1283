"""What is timed, and what a side of the benchmark gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mmcap.config.keys import Config
from mmcap.config.loading import load_config

# Does the work once. Returns the tokens or images done, and something to compare:
# the mean loss, the captions, or the last image's vector.
Round = Callable[[], tuple[int, Any]]
_EVERY_WORD_AND_OBJECT = ("data.min_count=1", "data.object_order=file")


@dataclass(frozen=True)
class Model:
    config: str
    vocabulary: int
    features: int
    objects: int  # of each image

    def settings(self, overrides: list[str]) -> list[str]:
        return [*_EVERY_WORD_AND_OBJECT, *overrides]

    def load(self, overrides: list[str]) -> Config:
        return load_config(self.config, self.settings(overrides))

    def flop(self, hidden: int) -> int:
        """The matmuls that train on one token: output layer, LSTM, and MAT's attention."""
        return 6 * (hidden * self.vocabulary + (11 if self.objects else 8) * hidden**2)


# The papers' sizes. Elliott's vocabulary is that of Multi30K German, and MAT's that of COCO.
MODELS = {
    "mlm": Model("elliott/mlm", 5382, 4096, 0),
    "mat": Model("mat/mat", 8791, 2048, 7),
}


@dataclass(frozen=True)
class Work:
    title: str
    model: str
    beam: int | None = None  # None to train
    seeds: int = 1
    networks: int = 0  # to extract by the backbone, or by it and the detector
    stubbed: bool = False  # to train without the model's arithmetic

    @property
    def kind(self) -> str:
        if self.stubbed:
            return "feeding"
        if self.networks:
            return "extracting"
        return "decoding" if self.beam else "training"


WORKS = {
    "mlm": Work("train elliott/mlm", "mlm"),
    "mat": Work("train mat/mat", "mat"),
    "beam": Work("decode mat/mat, beam 20", "mat", beam=20),
    "greedy": Work("decode elliott/mlm, greedy", "mlm", beam=1),
    "seeds": Work("train 3 seeds of elliott/mlm", "mlm", seeds=3),
    "extract": Work("extract, DINOv2", "mlm", networks=1),
    "detect": Work("extract, DINOv2 and DETR", "mlm", networks=2),
    "host": Work("feed mat/mat, without its arithmetic", "mat", stubbed=True),
}
