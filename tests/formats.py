"""One small set of captions and features, written in every format that mmcap reads."""

import csv
import json
import tarfile
from base64 import b64encode
from io import BytesIO
from unittest import mock

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from mmcap.ingest.tfds import library

NAMES = [f"{number}.jpg" for number in range(101, 113)]
SPLITS = dict(zip(NAMES, ["train"] * 8 + ["val"] * 2 + ["test"] * 2, strict=True))
NUMBERS = {name: int(name[:3]) for name in NAMES}
TEXTS = {name: f'A bär, "big" {"dog" if NUMBERS[name] % 2 else "cat"}' for name in NAMES}
GERMAN = {name: f"Ein großer {'Hund' if NUMBERS[name] % 2 else 'Kater'}" for name in NAMES}
VECTORS = np.random.default_rng(0).normal(size=(len(NAMES), 5)).astype(np.float32)
PARTS = {split: [n for n in NAMES if SPLITS[n] == split] for split in ("train", "val", "test")}


def write(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, list) and all(isinstance(line, str) for line in content):
        content = "".join(line + "\n" for line in content)
    text = content if isinstance(content, str) else json.dumps(content)
    path.write_bytes(text.encode(encoding))
    return path


def write_csv(path, rows, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def _lists(folder):
    for split, names in PARTS.items():
        write(folder / f"Flickr_8k.{split.replace('val', 'dev')}Images.txt", names)
    return folder


def flickr(folder):
    write(folder / "Flickr8k.token.txt", [f"{name}#0\t{TEXTS[name]}" for name in NAMES])
    return _lists(folder)


def kaggle8k(folder):
    write_csv(folder / "captions.txt", [("image", "caption"), *TEXTS.items()])
    return _lists(folder)


def kaggle30k(folder):
    lines = [f"{name}| 0| {TEXTS[name]}" for name in NAMES]
    lines[3] = lines[3].replace("0| ", "0   ")  # as in the published file
    write(folder / "results.csv", ["image_name| comment_number| comment", *lines])
    return _lists(folder)


def multi30k(folder):
    for split, names in PARTS.items():
        write(folder / f"task1/image_splits/{split}.txt", names)
        write(folder / f"task1/raw/{split}.en", [TEXTS[name] for name in names])
    return folder


def karpathy(folder, cocoid=False):
    images = [
        {
            "filename": name,
            "imgid": row,
            "split": "restval" if row == 7 else SPLITS[name],
            "sentences": [{"raw": TEXTS[name], "tokens": ["a", "b"]}],
        }
        | ({"cocoid": NUMBERS[name], "filepath": "val2014"} if cocoid else {})
        for row, name in enumerate(NAMES)
    ]
    return write(folder / "dataset_x.json", {"images": images, "dataset": "x"})


def _coco_images(names):
    return [{"id": NUMBERS[n], "file_name": n, "width": 200, "height": 100} for n in names]


def coco(folder):
    for split, names in PARTS.items():
        annotations = [
            {"image_id": NUMBERS[name], "id": 1, "caption": f" {TEXTS[name]}\n"}
            for name in reversed(names)
        ]
        content = {"images": _coco_images(names), "annotations": annotations}
        write(folder / f"annotations/captions_{split}2014.json", content)
    return folder


def instances(names=NAMES):
    """Each image has a dog in its top right quarter, and a crowd."""
    objects = [
        {"image_id": NUMBERS[name], "id": 1, "area": 1, "category_id": 18, "bbox": box}
        | {"iscrowd": crowd}
        for name in names
        for box, crowd in (([100, 0, 100, 50], 0), ([0, 0, 9, 9], 1))
    ]
    unused = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
    categories = [{"id": n, "name": f"c{n}"} for n in range(1, 91) if n not in unused]
    return {"images": _coco_images(names), "annotations": objects, "categories": categories}


def iapr(folder, german=False):
    for code, texts in {"eng": TEXTS, **({"ger": GERMAN} if german else {})}.items():
        for name, text in texts.items():
            document = (
                f"<DOC>\r\n<TITLE>R & B</TITLE>\r\n<DESCRIPTION>{text}; a wall;"
                f"{'</DESCRIPTION>' * (NUMBERS[name] % 2)}\r\n<NOTES>x</NOTES></DOC>"
            )
            path = folder / f"annotations_complete_{code}/00/{NUMBERS[name]}.{code}"
            write(path, document)
    for split, names in PARTS.items():
        write(folder / f"iaprtc12_{split}_list.txt", [f"00/{NUMBERS[name]}" for name in names])
    return folder


def grounded(folder, texts=TEXTS):
    for split, names in PARTS.items():
        write(folder / f"{split}_images", names)
        write(folder / f"{split}.1", [texts[name] for name in names])
    return folder


def grounded_h5(folder, texts=TEXTS, vectors=VECTORS):
    folder.mkdir(parents=True, exist_ok=True)
    with h5py.File(folder / "dataset.h5", "w") as file:
        file.create_group("restval")
        for name, vector in zip(NAMES, vectors, strict=True):
            group = file.create_group(f"{SPLITS[name]}/{PARTS[SPLITS[name]].index(name):06}")
            group.create_dataset("descriptions", data=[texts[name]], dtype=h5py.string_dtype())
            group["img_feats"] = vector
    return folder


def table(folder, suffix="csv", **dialect):
    rows = [("image", "caption", "language", "split")]
    rows += [(name, TEXTS[name], "en", SPLITS[name]) for name in NAMES]
    return write_csv(folder / f"captions.{suffix}", rows, **dialect)


def json_lines(folder):
    rows = [{"image": name, "caption": TEXTS[name], "split": SPLITS[name]} for name in NAMES]
    return write(folder / "captions.jsonl", list(map(json.dumps, rows)))


def photo(number):
    """The bytes of a small PNG whose colour follows from the number."""
    Image.new("RGB", (8, 6), (number * 20 % 256, number % 256, 90)).save(file := BytesIO(), "PNG")
    return file.getvalue()


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, content in members.items():
            content = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, BytesIO(content))
    return path


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def imagefolder(folder):
    for split, names in PARTS.items():
        rows = [json.dumps({"file_name": name, "text": TEXTS[name]}) for name in names]
        write(folder / split.replace("val", "validation") / "metadata.jsonl", rows)
    return folder


def sidecars(folder):
    for name in NAMES:
        text = write(folder / SPLITS[name] / f"{NUMBERS[name]}.txt", [TEXTS[name]])
        text.with_name(name).write_bytes(photo(NUMBERS[name]))
    return folder


def webdataset(folder, suffix="tar"):
    """The training captions are in .txt files, and the others in .json."""
    for split, names in PARTS.items():
        members = {name: photo(NUMBERS[name]) for name in names}
        for name in names:
            if split == "train":
                members[f"{NUMBERS[name]}.txt"] = TEXTS[name]
            else:
                members[f"{NUMBERS[name]}.json"] = json.dumps({"key": 0, "caption": TEXTS[name]})
        write_tar(folder / f"{split}-000000.{suffix}", dict(sorted(members.items())))
    return folder


def parquet(folder):
    for split, names in PARTS.items():
        rows = [
            {"image": {"bytes": photo(NUMBERS[name]), "path": name}, "caption": [TEXTS[name]]}
            for name in names
        ]
        write_parquet(folder / f"data/{split}-00000-of-00001-0a1b.parquet", rows)
    return folder


def blip(folder):
    for split, names in PARTS.items():
        rows = [{"image": f"images/{name}", "caption": [TEXTS[name]]} for name in names]
        write(folder / f"flickr30k_{split}.json", rows)
    return folder


def tfds(folder):
    """Run TFDS's own coco_captions builder, with local files in place of its downloads."""
    local = folder / "local"
    karpathy_images = json.loads(karpathy(folder, cocoid=True).read_text())["images"]
    for image in karpathy_images:
        image["sentences"][0]["sentid"] = image["imgid"]
    write(local / "dataset_coco.json", {"images": karpathy_images})
    for part, names in (("train2014", NAMES[:7]), ("val2014", NAMES[7:])):
        write(local / f"annotations/instances_{part}.json", instances(names))
        for name in names:
            write(local / part / name, "never decoded")
    with (
        library() as library_,
        mock.patch.object(
            library_.download.DownloadManager,
            "download_and_extract",
            lambda self, urls: dict.fromkeys(urls, local),
        ),
    ):
        builder = library_.builder("coco_captions", data_dir=folder / "tensorflow_datasets")
        config = library_.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    return folder / "tensorflow_datasets"


def tsv_line(image, boxes, features, size=(200, 100)):
    encoded = (b64encode(np.float32(array).tobytes()).decode() for array in (boxes, features))
    return "\t".join(map(str, (image, *size, len(boxes), *encoded)))
