"""What every reader yields."""

from dataclasses import dataclass

ImageId = str | int


@dataclass(frozen=True)
class Record:
    """One image of one split, with its raw captions by language."""

    id: ImageId
    split: str
    captions: dict[str, list[str]]


@dataclass(frozen=True)
class ReadOptions:
    lang: str | None = None
    task: int | None = None
