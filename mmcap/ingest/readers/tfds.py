"""A TFDS data set on disk with the features of `coco_captions`. Its images are never decoded."""

from pathlib import Path

from mmcap.data.names import split_name
from mmcap.ingest import tfds
from mmcap.ingest.records import Corpus, ReadOptions, Record


def read(path: Path, options: ReadOptions) -> Corpus:
    records = []
    for split, example in tfds.read_examples(path, "captions"):
        texts = [tfds.plain(text) for text in example["captions"]["text"]]
        languages = example["captions"].get("language", [options.language] * len(texts))
        captions: dict[str, list[str]] = {}
        for lang, text in zip(languages, texts, strict=True):
            captions.setdefault(tfds.plain(lang), []).append(text)
        image, name = tfds.plain(example["image/id"]), tfds.plain(example.get("image/filename"))
        records.append(Record(image, split_name(split), captions, name))
    return Corpus(records)
