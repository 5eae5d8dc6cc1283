"""Reading captions in any format. `prepare` and `score` both start here."""

import re
from dataclasses import replace
from pathlib import Path

from mmcap.base import limits
from mmcap.base.console import note
from mmcap.base.errors import MmcapError, unknown
from mmcap.ingest.readers import READERS
from mmcap.ingest.records import Corpus, ReadOptions, Record


def _tidy(record: Record, path: Path) -> Record:
    """Put each caption on one line, and drop the empty ones."""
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
    corpus = READERS[format.lower()](path, options)
    if not corpus.records:
        raise MmcapError(f"found no images in {path}. Is it in the {format} format?")
    texts = (text for r in corpus.records for own in r.captions.values() for text in own)
    if empty := sum(not text.strip() for text in texts):
        note(f"left out {empty:,} empty captions")
    return replace(corpus, records=[_tidy(record, path) for record in corpus.records])
