"""What every reader yields."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mmcap.data.names import ImageId

IMAGE_EXTENSION = r"\.(?i:jpe?g|png|gif|bmp|webp|tiff?|heic|avif|jfif)"


@dataclass(frozen=True)
class Record:
    """One image, with its raw captions by language. The split is None if the source has none."""

    id: ImageId
    split: str | None
    captions: dict[str, list[str]]
    # Feature files may know the image by these instead of its id.
    file_name: str | None = None
    number: int | None = None
    size: tuple[int, int] | None = None  # width and height in pixels


@dataclass(frozen=True)
class Corpus:
    records: list[Record]
    # Why the rows of one matrix without ids cannot be taken to follow the records, if they cannot.
    disorder: str | None = "these captions have no single order of images"
    features: Path | None = None  # the image vectors that the format brings along


@dataclass(frozen=True)
class ReadOptions:
    lang: str | None = None
    task: int | None = None
    tokens: bool = False
    all_clauses: bool = False

    @property
    def language(self) -> str:
        """The language of captions that name none."""
        return self.lang or "en"


def join_languages(versions: Iterable[Iterable[Record]]) -> list[Record]:
    """One record for each id and split, with the captions of all its versions."""
    joined: dict[tuple[ImageId, str | None], Record] = {}
    for record in (record for records in versions for record in records):
        if (first := joined.setdefault((record.id, record.split), record)) is not record:
            for lang, texts in record.captions.items():
                first.captions.setdefault(lang, []).extend(texts)
    return list(joined.values())
