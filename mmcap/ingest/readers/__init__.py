"""Caption formats, one file each. A reader turns a path into records."""

from collections.abc import Callable
from pathlib import Path

from mmcap.ingest.readers import (
    coco,
    flickr,
    groundedtranslation,
    iapr,
    imagefolder,
    karpathy,
    multi30k,
    parquet,
    sidecars,
    table,
    tfds,
    webdataset,
)
from mmcap.ingest.records import Corpus, ReadOptions

READERS: dict[str, Callable[[Path, ReadOptions], Corpus]] = {
    "flickr": flickr.read,
    "multi30k": multi30k.read,
    "coco": coco.read,
    "karpathy": karpathy.read,
    "iapr": iapr.read,
    "groundedtranslation": groundedtranslation.read,
    "table": table.read,
    "imagefolder": imagefolder.read,
    "parquet": parquet.read,
    "sidecars": sidecars.read,
    "webdataset": webdataset.read,
    "tfds": tfds.read,
}
