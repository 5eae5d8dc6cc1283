"""The splits that paths give, against Hugging Face's `datasets`, and the splits that are drawn."""

import json
import os

import numpy as np
import pytest
from formats import photo, write, write_csv, write_parquet, write_tar

import mmcap
from mmcap.data.store import Store
from mmcap.ingest.corpus import read_corpus
from mmcap.ingest.records import ReadOptions

LAYOUTS = [
    ["train/metadata.jsonl", "validation/metadata.jsonl", "test/metadata.jsonl"],
    ["data/training/metadata.jsonl", "data/dev/metadata.jsonl", "data/evaluation/metadata.jsonl"],
    ["train2014/metadata.jsonl", "val2014/metadata.jsonl"],
    ["my-train/metadata.jsonl", "eval_set/metadata.jsonl", "contest/metadata.jsonl"],
    ["trains/metadata.jsonl", "protest/metadata.jsonl"],
    ["data/train-00000-of-00001.parquet", "data/hard-00000-of-00001-ab.parquet", "test/a.parquet"],
    ["train/train-00000-of-00001.parquet", "test/train-00000-of-00001.parquet"],
    ["coco_train-00000-of-00001.parquet", "coco.valid.parquet", "testing 1.parquet"],
    ["train/a.parquet", "test.parquet"],
    ["part-00000-of-00002.parquet", "part-00001-of-00002.parquet"],
    ["en/train/0.parquet", "en/val/0.parquet", "de/train/0.parquet"],
    ["train-000.tar", "train-001.tar", "val-000.tar", "extra.tar"],
    ["train/000.tar", "test/000.tar"],
    ["data/train-00000-of-00001.tar", "data/validation-00000-of-00001.tar"],
    ["latest.tar", "interval.tar"],
]


@pytest.fixture
def load_dataset(tmp_path):
    """Hugging Face's loader, kept offline."""
    datasets = pytest.importorskip("datasets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
        yield lambda folder: datasets.load_dataset(os.fspath(folder), cache_dir=tmp_path / "cache")


def write_sample(file, number):
    text = f"Photograph number {number}."
    if file.suffix == ".tar":
        write_tar(file, {f"{number}.png": photo(number), f"{number}.txt": text})
    elif file.suffix == ".parquet":
        write_parquet(file, [{"image": {"bytes": photo(number), "path": "a.png"}, "txt": text}])
    else:
        write(file, [json.dumps({"file_name": "a.png", "txt": text})])
        file.with_name("a.png").write_bytes(photo(number))


@pytest.mark.parametrize("files", LAYOUTS, ids=" ".join)
def test_paths_give_the_splits_that_hugging_face_finds(files, load_dataset, tmp_path):
    for number, file in enumerate(files):
        write_sample(tmp_path / "source" / file, number)
    theirs = {
        text: name.replace("validation", "val")
        for name, split in load_dataset(tmp_path / "source").items()
        for text in split.data["txt"].to_pylist()
    }
    records = read_corpus("table", tmp_path / "source", ReadOptions()).records
    ours = {record.captions["en"][0]: record.split or "train" for record in records}
    assert len(ours) == len(files)
    # It drops the files that are in no split, and mmcap keeps them apart.
    assert ours == dict.fromkeys(ours, "unsplit") | theirs


@pytest.mark.parametrize("packed", [False, True])
def test_an_outer_name_does_not_hide_the_test_images(packed, tmp_path):
    names = [f"{split}/a.{suffix}" for split in ("test", "train") for suffix in ("png", "txt")]
    if packed:
        write_tar(tmp_path / "training_data.tar", dict.fromkeys(names, "A dog."))
    else:
        for name in names:
            write(tmp_path / "training_data" / name, "A dog.")
    records = read_corpus("table", tmp_path, ReadOptions()).records
    assert [record.split for record in records] == ["test", "train"]


def test_a_column_of_split_names_gives_the_splits_whatever_its_heading(tmp_path):
    rows = [("image", "caption", "fold"), ("a.jpg", "A dog.", "train"), ("b.jpg", "A cat.", "Test")]
    file = write_csv(tmp_path / "t.csv", rows)
    for name, expected in [(None, ["train", "test"]), ("none", [None, None])]:
        records = read_corpus("table", file, ReadOptions(split_column=name)).records
        assert [record.split for record in records] == expected


@pytest.mark.parametrize("source", ["features", "objects", "table", "sidecars", "tar", "parquet"])
def test_identical_images_are_drawn_into_one_split(source, tmp_path):
    """Each of 20 photographs is there three times, under other names."""
    copies = {f"{number}.png": number % 20 for number in range(60)}
    rows = [(name, f"Copy of {original}.") for name, original in copies.items()]
    path, options = write_csv(tmp_path / "in/t.csv", [("image", "caption"), *rows]), {}
    photos = {name: photo(original) for name, original in copies.items()}
    texts = {name.replace("png", "txt"): text.encode() for name, text in rows}
    if source in ("features", "objects"):
        vectors = np.float32([*copies.values()])[:, None]
        np.savez(tmp_path / "f.npz", image_id=list(copies), features=vectors)
        options = {source: tmp_path / "f.npz"}
    elif source == "tar":
        path = write_tar(tmp_path / "t.tar", photos | texts)
    elif source == "parquet":
        table = [{"image": {"bytes": photos[x], "path": x}, "caption": text} for x, text in rows]
        path = write_parquet(tmp_path / "t.parquet", table)
    else:
        for name, content in (photos | texts).items():
            (path.parent / name).write_bytes(content)
        if source == "sidecars":
            path.unlink()
            path = path.parent
    mmcap.prepare("table", path, tmp_path / "data", **options)
    splits = Store(tmp_path / "data").all_splits()
    assert [len(split) for split in splits] == [48, 6, 6]
    assert [len({own[0] for own in split.captions("en")}) for split in splits] == [16, 2, 2]
