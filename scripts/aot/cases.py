"""The cases that can be compiled."""

from itertools import product
from typing import NamedTuple

# Each config's vocabulary, and the width of its features.
MODELS = {
    "elliott/mlm": (5382, 4096),
    "mat/mat": (8791, 2048),
    "translator/text": (6000, 384),
    "translator/captioner": (5000, 384),
    "transformer/tiny": (10_000, 384),
}
# Each config's base. Only its config and its tokeniser are downloaded.
PRETRAINED = {"vlm/lora": "smolvlm", "t5/lora": "t5-small"}
MODELS |= {"vlm/lora": (49_280, 64 * 576), "t5/lora": (32_100, 384)}
NETWORKS = ("dinov2", "resnet", "vgg16", "detr")
# Each program's models and precisions.
PROGRAMS = {
    "train": (MODELS, ("float32", "bfloat16", "default")),
    "greedy": (MODELS, ("float32", "default")),
    "beam": (MODELS, ("float32", "bfloat16", "default")),
    "sample": (MODELS, ("float32", "default")),
    "seeds": (MODELS, ("float32",)),  # three in one training program
    "required": (MODELS, ("float32",)),
    "diverse": (MODELS, ("float32",)),
    "extract": (NETWORKS, ("float32",)),
}


class Case(NamedTuple):
    program: str
    model: str
    target: str  # a card, or "tpu"
    devices: int
    precision: str
    shapes: int  # of the batches that a training program has a branch for
    batch: int | None = None  # in place of the recipe's batch size, in training


def grid(targets: list[str], counts: list[int], shapes: int, batch: int | None) -> list[Case]:
    return [
        Case(program, *rest, *((shapes, batch) if program == "train" else (1, None)))
        for program, (models, precisions) in PROGRAMS.items()
        for rest in product(models, targets, counts, precisions)
    ]


def widest_first(cases: list[Case], done: list[Case]) -> list[Case]:
    """Order the cases so that a run which is stopped early has covered as much as it could.

    The next case is the one with the most values that its model's program has not had yet.
    """

    def traits(case: Case) -> set[tuple[object, ...]]:
        return {(case.program, case.model, value) for value in case[1:]}

    seen = set().union(*map(traits, done))
    waiting, ordered = [case for case in cases if case not in done], []
    while waiting:
        ordered.append(case := max(waiting, key=lambda case: len(traits(case) - seen)))
        waiting.remove(case)
        seen |= traits(case)
    return ordered
