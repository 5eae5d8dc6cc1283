"""Caption formats, one file each. A reader turns a path into records."""

from collections.abc import Callable
from pathlib import Path

from mmcap.data.readers import flickr, multi30k
from mmcap.data.records import ReadOptions, Record

READERS: dict[str, Callable[[Path, ReadOptions], list[Record]]] = {
    "flickr": flickr.read,
    "multi30k": multi30k.read,
}
