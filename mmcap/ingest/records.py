"""What every reader takes and returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mmcap.data.captions import ImageId

IMAGE_EXTENSION = (
    r"\.(?i:jpe?g|jpe|jfif|jp[2x]|j2k|mpo|a?png|gif|bmp|dib|webp|tiff?|hei[cf]|hif|avif|p[bgpn]m"
    r"|tga|pcx|psd|qoi|sgi|dds|ico|fits)"
)
# A heading, a dotted path, a position counted from 1, or "none". With None, mmcap looks for it.
ColumnName = str | int | None


@dataclass(frozen=True)
class Record:
    """One image, with its raw captions by language. The split is None if the source has none."""

    id: ImageId
    split: str | None
    captions: dict[str, list[str]]
    # Feature files and results may name the image by these instead of its id.
    file_name: str | None = None
    number: int | None = None  # Karpathy's imgid
    size: tuple[int, int] | None = None  # width and height in pixels
    other_id: ImageId | None = None  # a table's image_id, where another column gives the id
    excluded: bool = False  # the data set itself rules out every caption of this image


@dataclass(frozen=True)
class Corpus:
    """The records of one source."""

    records: list[Record]
    # Why the rows of one matrix without ids cannot be taken to follow the records, if they cannot.
    disorder: str | None = "these captions have no single order of images"
    features: Path | None = None  # the image vectors that come with the format
    layout: str = ""  # for messages, if the format has several
    packed_photographs: Iterable[tuple[str, bytes]] = ()  # by id, and read only on demand


@dataclass(frozen=True)
class ReadOptions:
    """The options of `prepare` and `score` that affect reading."""

    lang: str | None = None
    task: int | None = None
    tokens: bool = False
    all_clauses: bool = False
    encoding: str | None = None
    image_column: ColumnName = None
    caption_column: ColumnName = None
    language_column: ColumnName = None
    split_column: ColumnName = None
    as_is: bool = False  # lines are sentences, whatever fields or markers they seem to have
    # References are "ordered" if the results have no ids, so that only their order matters.
    purpose: Literal["data set", "references", "ordered references", "results"] = "data set"

    @property
    def columns(self) -> dict[str, str | None]:
        """What the user named as the column of each role."""
        names = {
            "image": self.image_column,
            "caption": self.caption_column,
            "language": self.language_column,
            "split": self.split_column,
        }
        return {role: None if name is None else str(name) for role, name in names.items()}

    @property
    def language(self) -> str:
        """The language of captions that name none."""
        return self.lang or "en"


def merge_records(sources: Iterable[Iterable[Record]]) -> list[Record]:
    """One record for each id and split, with its captions from all the sources."""
    merged: dict[tuple[str, str | None], Record] = {}
    for records in sources:
        for record in records:
            first = merged.setdefault((str(record.id), record.split), record)
            if first is not record:
                for lang, texts in record.captions.items():
                    first.captions.setdefault(lang, []).extend(texts)
    return list(merged.values())
