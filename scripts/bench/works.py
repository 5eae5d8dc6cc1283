"""What is timed, and what a side of the benchmark gives back."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mmcap.config.keys import Config
from mmcap.config.loading import load_config

# Does the work once. Returns the tokens or images done, and something to compare:
# the mean loss, the captions, or the last image's vector.
Round = Callable[[], tuple[int, Any]]
LLAMA_SERVER = "llama-server"
_EVERY_WORD_AND_OBJECT = ("data.min_count=1", "data.object_order=file", "data.subwords=null")
_CONSTANT_RATE = ("train.warmup_steps=0", "train.decay=none", "train.accumulate=1")
_BRIEFLY = ("train.max_epochs=5", "train.warmup_steps=200", "train.decay=linear")


@dataclass(frozen=True)
class Model:
    config: str
    vocabulary: int
    features: int  # their width, or 0 for a model that translates
    objects: int  # the most that an image has
    squares: int  # a token's matmuls before the output layer, in square matrices of its width
    captions: int  # in the training split of the data set whose sizes it has
    real: tuple[str, ...]  # on real data: a shipped model, or a config to train and its overrides

    def settings(self, overrides: list[str]) -> list[str]:
        limit = f"decode.max_length={30 if self.features else 80}"  # the same for every side
        return [*_EVERY_WORD_AND_OBJECT, *_CONSTANT_RATE, limit, *overrides]

    def flop(self, hidden: int) -> int:
        """The matmuls that train on one token. A source sentence counts as long as its target."""
        return 6 * (hidden * self.vocabulary + self.squares * hidden**2)


# The papers' sizes. Elliott's vocabulary is that of Multi30K German, and MAT's that of COCO.
MODELS = {
    "mlm": Model(
        "elliott/mlm",
        5382,
        4096,
        0,
        8,
        29_000,
        ("elliott/mlm", *_BRIEFLY, "train.learning_rate=8e-3"),
    ),
    "mat": Model(
        "mat/mat",
        8791,
        2048,
        7,
        11,
        566_435,
        ("mat/mat_adam", *_BRIEFLY, "train.learning_rate=3e-3", "model.hidden=256"),
    ),
    "translator": Model("translator/text", 6000, 0, 0, 44, 29_000, ("translator-en-de",)),
    "transformer": Model("transformer/tiny", 10_000, 0, 0, 80, 29_000, ("transformer-en-de",)),
}

PRETRAINED = {
    "smolvlm": ("vlm/lora", "decode.max_length=30"),
    "t5": ("t5/lora", "decode.max_length=80"),
}


@dataclass(frozen=True)
class Work:
    title: str
    model: str
    beam: int | None = None  # None to train
    shortlist: int | None = None
    early_stopping: bool = False
    seeds: int = 1
    networks: tuple[str, ...] = ()  # the backbone to extract by, and any detector
    stubbed: bool = False  # to train without the model's arithmetic
    stored: bool = False  # to start from SmolVLM's image tokens, and not from the photographs
    command: bool = False  # to time a new process in each round
    fast: bool = False  # for mmcap in bfloat16, and CTranslate2 in int8
    count: int | None = None  # of the photographs or sentences, where not all are used

    def settings(self, overrides: list[str]) -> list[str]:
        if self.model in PRETRAINED:
            return [*PRETRAINED[self.model][1:], *_CONSTANT_RATE, *overrides]
        return MODELS[self.model].settings(overrides)

    def config(self, overrides: list[str]) -> Config:
        name = PRETRAINED[self.model][0] if self.model in PRETRAINED else MODELS[self.model].config
        return load_config(name, self.settings(overrides))

    @property
    def with_llama_cpp(self) -> bool:
        """Its server takes only photographs and has no beam search. It need not be installed."""
        suits = self.model == "smolvlm" and self.beam == 1 and not (self.stored or self.command)
        return suits and shutil.which(LLAMA_SERVER) is not None

    @property
    def kind(self) -> str:
        if self.model == "smolvlm":
            return "captioning" if self.beam else "fine_tuning"
        if self.model == "t5":
            return "translating"
        if self.stubbed:
            return "feeding"
        if self.networks:
            return "extracting"
        return "decoding" if self.beam else "training"


WORKS = {
    "mlm": Work("train elliott/mlm", "mlm"),
    "mat": Work("train mat/mat", "mat"),
    "translator": Work("train translator/text", "translator"),
    "beam": Work("decode MAT, beam 20", "mat", beam=20),
    "greedy": Work("decode Elliott's MLM, greedy", "mlm", beam=1),
    "translate": Work("decode the translator, beam 5", "translator", beam=5),
    "transformer": Work("decode the Transformer, beam 5", "transformer", beam=5),
    "early-transformer": Work(
        "not exact: the Transformer, early stopping", "transformer", beam=5, early_stopping=True
    ),
    "seeds": Work("train 3 seeds of elliott/mlm", "mlm", seeds=3),
    "extract": Work("extract, DINOv2", "mlm", networks=("dinov2",)),
    "detect": Work("extract, DINOv2 and DETR", "mlm", networks=("dinov2", "detr")),
    "siglip": Work("extract, SigLIP", "mlm", networks=("siglip",)),
    "short-beam": Work("not exact: MAT, beam 20, 768 words", "mat", beam=20, shortlist=768),
    "short-greedy": Work("not exact: MLM, greedy, 768 words", "mlm", beam=1, shortlist=768),
    "early": Work(
        "not exact: the translator, early stopping", "translator", beam=5, early_stopping=True
    ),
    "smolvlm": Work("SmolVLM on photographs, greedy", "smolvlm", beam=1),
    "smolvlm-tokens": Work("SmolVLM on image tokens, beam 5", "smolvlm", beam=5, stored=True),
    "lora": Work("LoRA on photographs", "smolvlm", count=8),
    "lora-tokens": Work("LoRA on image tokens", "smolvlm", stored=True, count=8),
    "t5": Work("T5, beam 5", "t5", beam=5),
    "fast-t5": Work("not exact: T5 in bfloat16, beside int8", "t5", beam=5, fast=True),
    "photograph": Work("command: one photograph", "smolvlm", beam=1, command=True, count=1),
    "sentence": Work("command: one sentence", "t5", beam=5, command=True, count=1),
    "sentences": Work("command: all sentences", "t5", beam=5, command=True),
    "epoch": Work("command: one epoch of elliott/mlm", "mlm", command=True),
    "host": Work("feed mat/mat, without its arithmetic", "mat", stubbed=True),
}
