"""The published layouts of English captions: COCO's and Karpathy's JSON, and Flickr's text."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmcap.data.captions import ImageId, split_name
from mmcap.ingest.paths import named, one_file
from mmcap.ingest.records import IMAGE_EXTENSION, Corpus, ReadOptions, Record
from mmcap.ingest.splits import listed_splits
from mmcap.ingest.table_files import read_table
from mmcap.ingest.table_rows import corpus_of, rows_of
from mmcap.io.console import note
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import listing, read_json, read_names
from mmcap.io.validation import Many, validate

_COCO_FILE = r"(captions|image_info)_(?P<split>[a-z-]+)(?P<year>\d*)[^.]*\.json(\.gz)?"
KARPATHY_FILES = r"dataset.*\.json(\.gz)?"
FLICKR_FILES = r"(?!.*\.lemma\.).*token(\.txt)?|captions\.txt|results\.csv"
NUMBERED_FILE = re.compile(rf'"?[^\t,;|#]+{IMAGE_EXTENSION}#\d')
_SPLIT_LIST = re.compile(r"(?:.*[._-])?(?P<split>[a-z0-9]+?)_?images\.txt", re.IGNORECASE)


@dataclass(frozen=True)
class Image:
    id: ImageId
    file_name: str | int | None = None
    width: int | None = None
    height: int | None = None

    @property
    def size(self) -> tuple[int, int] | None:
        if self.width is None or self.height is None or min(self.width, self.height) < 1:
            return None
        return self.width, self.height


@dataclass(frozen=True)
class _Annotation:
    image_id: ImageId
    caption: str
    is_rejected: bool | None = False  # VizWiz marks spam with this
    is_precanned: bool | None = False  # and with this, its stock sentence for unusable photographs


@dataclass(frozen=True)
class _CocoFile:
    images: Many[Image] = field(default_factory=list)
    annotations: Many[_Annotation] = field(default_factory=list)


def _distinct_images(path: Path, images: list[Image]) -> dict[str, Image]:
    """Some converters list an image once for each of its captions."""
    distinct: dict[str, Image] = {}
    for image in images:
        first = distinct.setdefault(str(image.id), image)
        if first.file_name != image.file_name:
            raise MmcapError(
                f"{path} uses an id twice: {image.id} is both {first.file_name} and "
                f"{image.file_name}. Give each image an id of its own."
            )
    return distinct


def _read_coco_file(path: Path, options: ReadOptions) -> list[Record]:
    content = validate(_CocoFile, read_json(path, options.encoding), path)
    images = _distinct_images(path, content.images)
    captions: dict[str, list[str]] = {}
    excluded = 0
    for annotation in content.annotations:
        own = captions.setdefault(str(annotation.image_id), [])
        if annotation.is_rejected or annotation.is_precanned:
            excluded += 1
        else:
            own.append(annotation.caption)
        if not content.images or options.purpose != "data set":
            images.setdefault(str(annotation.image_id), Image(annotation.image_id))
    if strangers := sorted(captions.keys() - images.keys()):
        raise MmcapError(
            f"{path} has captions for ids that are not among its images: {some(strangers)}. "
            "Add those images, or remove their captions."
        )
    if excluded:
        note(
            f"{path.name}: left out {excluded:,} captions that are marked is_rejected or "
            "is_precanned, as VizWiz does"
        )
    return [
        Record(
            image.id,
            None,
            {options.language: captions.get(key, [])} if captions else {},
            None if image.file_name is None else str(image.file_name),
            size=image.size,
            excluded=captions.get(key) == [],
        )
        for key, image in images.items()
    ]


def _splits_of(files: list[Path]) -> dict[Path, str]:
    """The split in each file's name. A year stays in it only if it is not the captions' year."""
    names = {
        file: match for file in files if (match := re.fullmatch(_COCO_FILE, file.name.lower()))
    }
    years = {match["year"] for match in names.values() if match[1] == "captions"}
    if len(years) > 1:
        raise MmcapError(
            f"{files[0].parent} has captions of the years {some(sorted(years))}, which put the "
            "same images in different splits. Keep one year's files in a folder of their own."
        )
    return {
        file: split_name(match["split"].replace("-", "_"))
        + ("" if match["year"] in years else match["year"])
        for file, match in names.items()
    }


def coco_files_in(folder: Path) -> list[Path]:
    """COCO's files in a folder, or in its subfolder `annotations`."""
    inner = [path for path in named(folder, "annotations") if path.is_dir()]
    return named(inner[0] if inner else folder, _COCO_FILE)


def read_coco(path: Path, options: ReadOptions) -> Corpus:
    """Read captions or `image_info`. One file has no splits, and several have theirs by name."""
    files = coco_files_in(path) if path.is_dir() else [path]
    if not files:
        raise MmcapError(f"{path} has no file such as captions_train2017.json. Name the file.")
    if len(files) == 1:
        return Corpus(_read_coco_file(files[0], options), disorder=None)
    return Corpus(
        [
            replace(record, split=split)
            for file, split in _splits_of(files).items()
            for record in _read_coco_file(file, options)
        ]
    )


@dataclass(frozen=True)
class _Sentence:
    raw: str = ""
    tokens: Many[str] = field(default_factory=list)


@dataclass(frozen=True)
class _KarpathyImage:
    filename: str
    sentences: Many[_Sentence] = field(default_factory=list)
    split: str | None = None
    imgid: int | None = None
    cocoid: int | None = None


@dataclass(frozen=True)
class _KarpathyFile:
    images: Many[_KarpathyImage]


def _karpathy_record(image: _KarpathyImage, options: ReadOptions) -> Record:
    split = split_name(image.split) if image.split else None
    tokenised = options.tokens and split in ("train", "restval")  # references stay raw
    texts = [
        (" ".join(s.tokens) or s.raw) if tokenised else (s.raw or " ".join(s.tokens))
        for s in image.sentences
    ]
    name = image.filename if image.cocoid is None else image.cocoid
    return Record(
        name, split, {options.language: texts} if texts else {}, image.filename, image.imgid
    )


def read_karpathy(path: Path, options: ReadOptions) -> Corpus:
    """An image's id is its `cocoid` if it has one, and otherwise its file name."""
    file = one_file(path, KARPATHY_FILES, "dataset_coco.json")
    images = validate(_KarpathyFile, read_json(file, options.encoding), file).images
    unsplit = [image.filename for image in images if not image.split]
    if 0 < len(unsplit) < len(images):
        raise MmcapError(f"{file} has no split for {some(unsplit)}. Give all images one, or none.")
    # Some programs pick a matrix's column by imgid and others by position, so both must agree.
    shifted = [image.filename for row, image in enumerate(images) if image.imgid not in (None, row)]
    return Corpus(
        [_karpathy_record(image, options) for image in images],
        f"in {file.name}, the imgid of {shifted[0]} is not its position" if shifted else None,
        next(iter(named(path, r"vgg_feats\.mat")), None) if path.is_dir() else None,
    )


def _find_splits(folder: Path) -> dict[str, Path]:
    splits: dict[str, Path] = {}
    for file in listing(folder):
        if match := _SPLIT_LIST.fullmatch(file.name):
            split = split_name(match["split"])
            if splits.setdefault(split, file) != file:
                raise MmcapError(f"{splits[split]} and {file} both list {split}. Keep one.")
    return splits


def read_flickr(path: Path, options: ReadOptions) -> Corpus:
    """Read `name.jpg#n<TAB>caption` lines or Kaggle's CSV, and any split lists beside them."""
    file = one_file(path, FLICKR_FILES, "Flickr8k.token.txt or captions.txt")
    (rows,) = rows_of([read_table(file, options)], options)
    rows = [row._replace(image=re.sub(r"#\d+$", "", str(row.image))) for row in rows]
    corpus = corpus_of(rows, options, "flickr", ordered=True)
    lists = {
        split: (list_file, read_names(list_file, options.encoding))
        for split, list_file in _find_splits(file.parent).items()
    }
    return Corpus(listed_splits(corpus.records, lists)) if lists else corpus
