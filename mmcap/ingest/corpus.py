"""Reading captions in any format. `prepare` and `score` both start here."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mmcap.ingest import english_layouts, folders, multilingual_layouts, tfds
from mmcap.ingest.plain_lines import note_example, refuse_markers
from mmcap.ingest.records import Corpus, ReadOptions, Record
from mmcap.io import limits
from mmcap.io.console import note
from mmcap.io.errors import MmcapError, unknown

Reader = Callable[[Path, ReadOptions], Corpus]

_WITH_COLUMNS: dict[str, Reader] = {
    "table": folders.read,
    "imagefolder": folders.read_imagefolder,
    "parquet": folders.read_parquet_files,
    "webdataset": folders.read_webdataset,
    "flickr": english_layouts.read_flickr,
}
READERS: dict[str, Reader] = _WITH_COLUMNS | {
    "sidecars": folders.read_sidecars,
    "coco": english_layouts.read_coco,
    "karpathy": english_layouts.read_karpathy,
    "multi30k": multilingual_layouts.read_multi30k,
    "iapr": multilingual_layouts.read_iapr,
    "groundedtranslation": multilingual_layouts.read_groundedtranslation,
    "tfds": tfds.read_tfds,
}


def _tidy(record: Record, path: Path) -> Record:
    """Put each caption on one line, and drop the empty ones."""
    if re.search("[\ud800-\udfff]", str(record.id)):
        raise MmcapError(f"the name of {record.id!a} in {path} is not UTF-8. Rename the file.")
    captions: dict[str, list[str]] = {}
    for lang, texts in record.captions.items():
        for text in filter(None, map(str.strip, texts)):
            limits.check_caption(text, f"{record.id} in {path}")
            captions.setdefault(lang, []).append(re.sub(r"[\r\n]+", " ", text))
    return replace(record, captions=captions)


def read_corpus(format: str, path: Path, options: ReadOptions) -> Corpus:
    """Read the file or folder at `path` with the reader that `format` names."""
    if format.lower() not in READERS:
        raise unknown("format", format, READERS)
    if not path.exists():
        raise MmcapError(f"{path} does not exist. Name the file or folder with the captions.")
    if any(options.columns.values()) and format.lower() not in _WITH_COLUMNS:
        raise MmcapError(f"the format {format} has no columns to choose. Read {path} as `table`.")
    corpus = READERS[format.lower()](path, options)
    if not corpus.records:
        raise MmcapError(f"found no images in {path}. Is it in the {format} format?")
    texts = [text for r in corpus.records for own in r.captions.values() for text in own]
    empty = sum(not text.strip() for text in texts)
    # A record has a language, even without a caption, if its source has a place for one.
    is_image_list = options.caption_column == "none" or not any(r.captions for r in corpus.records)
    if empty == len(texts) and not is_image_list:
        raise MmcapError(
            f"found no caption in {path}. Name their column or key with --caption-column, or pass "
            "`--caption-column none` for a list of images."
        )
    if empty:
        note(f"left out {empty:,} empty captions")
    if not options.as_is:
        refuse_markers(texts, path)
    records = [_tidy(record, path) for record in corpus.records]
    example = next((record for record in records if record.captions), records[0])
    caption = next((own[0] for own in example.captions.values()), None)
    note_example(path, corpus.layout or format.lower(), example.id, caption)
    return replace(corpus, records=records)
