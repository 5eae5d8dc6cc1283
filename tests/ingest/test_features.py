import json
import pickle

import formats
import h5py
import numpy as np
import pytest
import scipy.io
from formats import NAMES, NUMBERS, PARTS, VECTORS, tsv_line, write
from helpers import TINY, invoke
from numpy.testing import assert_allclose, assert_array_equal

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Store

RANDOM = np.random.default_rng(1)
MAPS = RANDOM.normal(size=(len(NAMES), 2, 2, 5)).astype(np.float16)
OBJECTS = [RANDOM.normal(size=(1 + row % 3, 5)).astype(np.float32) for row in range(len(NAMES))]


@pytest.fixture
def prepare(tmp_path):
    source = formats.karpathy(tmp_path / "captions")

    def prepare(format="karpathy", path=source, **options):
        mmcap.prepare(format, path, tmp_path / "data", overwrite=True, **options)
        return Store(tmp_path / "data")

    return prepare


def save_npy(path, array):
    path.parent.mkdir(exist_ok=True)
    np.save(path, array)
    return path


def save_npz(path, arrays):
    path.parent.mkdir(exist_ok=True)
    np.savez_compressed(path, **arrays)
    return path


def save_hdf5(path, arrays, **options):
    with h5py.File(path, "w", **options) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="gzip")
    return path


def save_mat(path, matrix, new):
    if not new:
        scipy.io.savemat(path, {"feats": matrix})
        return path
    return save_hdf5(path, {"feats": matrix.T}, userblock_size=512)


def each(folder, names, arrays, key=None):
    for name, array in zip(names, arrays, strict=True):
        if key:
            save_npz(folder / f"{name}.npz", {key: array})
        else:
            save_npy(folder / f"{name}.npy", array)
    return folder


BACKWARDS = {"features": VECTORS[::-1], "image_id": np.array(NAMES[::-1], "S")}
KEYED = dict(zip(NAMES, VECTORS, strict=True))
BY_ID = {
    "npz table": lambda p: save_npz(p / "f.npz", BACKWARDS),
    "npz by id": lambda p: save_npz(p / "f.npz", KEYED),
    "hdf5 table": lambda p: save_hdf5(p / "f.h5", BACKWARDS),
    "hdf5 by number": lambda p: save_hdf5(
        p / "f.HDF5", {f"000{k[:3]}": v for k, v in KEYED.items()}
    ),
    "a file an image": lambda p: each(p / "f", NAMES, VECTORS.astype(">f4")),
    "a file an imgid": lambda p: each(p / "f", range(len(NAMES)), VECTORS[:, None], "z"),
    "tsv": lambda p: write(p / "f.tsv", [tsv_line(k, [[0] * 4], [v]) for k, v in KEYED.items()]),
}
BY_POSITION = {
    "npy": lambda p: save_npy(p / "f.npy", np.asfortranarray(VECTORS)),
    "npz": lambda p: save_npz(p / "f.npz", {"arr_0": VECTORS}),
    "mat columns": lambda p: save_mat(p / "f.mat", VECTORS.T, new=False),
    "mat rows": lambda p: save_mat(p / "f.mat", VECTORS, new=False),
    "mat 7.3 columns": lambda p: save_mat(p / "f.mat", VECTORS.T, new=True),
    "mat 7.3 rows": lambda p: save_mat(p / "f.mat", VECTORS, new=True),
}


@pytest.mark.parametrize("kind", BY_ID | BY_POSITION)
def test_every_container_gives_the_same_vectors(kind, prepare, tmp_path, capsys):
    data = prepare(features=(BY_ID | BY_POSITION)[kind](tmp_path))
    assert data.arrays["image"].tobytes() == VECTORS.tobytes()
    said = "by position" in capsys.readouterr().err
    assert said == data.origin.by_position == (kind in BY_POSITION)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.longdouble, np.uint8])
def test_features_keep_their_type(dtype, prepare, tmp_path):
    vectors = np.abs(VECTORS).astype(dtype)
    stored = prepare(features=save_npy(tmp_path / "f.npy", vectors)).arrays["image"]
    assert_array_equal(stored, vectors, strict=True)


def test_features_stay_with_their_images_through_a_seeded_split(prepare, tmp_path):
    file = write(tmp_path / "t.csv", ["image,caption", *(f"{name},a dog" for name in NAMES)])
    data = prepare("table", file, features=save_npy(tmp_path / "f.npy", VECTORS))
    stored = [name for split in data.all_splits() for name in split.ids]
    assert stored != NAMES
    assert_array_equal(data.arrays["image"], [KEYED[name] for name in stored])


def test_a_large_npz_member_is_unpacked_to_disk(prepare, tmp_path):
    wide = np.repeat(VECTORS, 80_000, axis=1)
    data = prepare(features=save_npz(tmp_path / "f.npz", {"image_id": NAMES, "features": wide}))
    assert_array_equal(data.arrays["image"], wide)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["captions", "data", "f.npz"]


def test_multi30ks_files_give_vectors_and_cells_for_each_split(prepare, tmp_path):
    for split, names in PARTS.items():
        rows, name = [NAMES.index(n) for n in names], split.replace("test", "test_2016_flickr")
        save_npy(tmp_path / f"f/{name}-resnet50-avgpool.npy", VECTORS[rows])
        save_npy(tmp_path / f"f/{name}-resnet50-res4frelu.npy", MAPS[rows].transpose(0, 3, 1, 2))
    save_npy(tmp_path / "f/test_2017_flickr-resnet50-avgpool.npy", VECTORS[:2])
    source = ("multi30k", formats.multi30k(tmp_path / "m"))
    data = prepare(*source, features=tmp_path / "f", objects=tmp_path / "f")
    assert_array_equal(data.arrays["image"], VECTORS)
    assert_array_equal(data.arrays["object_features"], MAPS.reshape(-1, 5), strict=True)
    assert_array_equal(data.arrays["object_boxes"][1], [0.5, 0, 1, 0.5])
    save_npy(tmp_path / "f/val-resnet50-avgpool.npy", VECTORS[:3])
    with pytest.raises(MmcapError, match="3 rows but the val split lists 2 images"):
        prepare(*source, features=tmp_path / "f")


def test_a_map_or_objects_given_as_features_are_averaged(prepare, tmp_path):
    stored = prepare(features=each(tmp_path / "a", NAMES, MAPS, "feat")).arrays["image"]
    assert_allclose(stored, MAPS.astype(float).mean(axis=(1, 2)), atol=1e-3)
    stored = prepare(features=each(tmp_path / "b", NAMES, OBJECTS)).arrays["image"]
    assert_allclose(stored, [own.mean(axis=0) for own in OBJECTS], atol=1e-6)


def tsv_lines():
    pairs = zip(NUMBERS.values(), OBJECTS, strict=True)
    return [tsv_line(image, [[20, 20, 100, 100]] * len(own), own) for image, own in pairs]


def test_tsv_shards_and_folders_of_objects_and_boxes_give_one_data_set(prepare, tmp_path):
    source = ("coco", formats.coco(tmp_path / "coco"))
    write(tmp_path / "tsv/f.tsv.0", "\r\n".join(tsv_lines()[:4:-1]))
    write(tmp_path / "tsv/f.tsv.1", [*tsv_lines()[:5], ""], "utf-8-sig")
    data = prepare(*source, objects=tmp_path / "tsv")
    assert_array_equal(data.arrays["object_features"], np.concatenate(OBJECTS))
    assert_array_equal(np.diff(data.arrays["object_offsets"]), list(map(len, OBJECTS)))
    assert_allclose(data.arrays["object_boxes"][0], [0.1, 0.2, 0.5, 1])
    objects = each(tmp_path / "x_att", NUMBERS.values(), OBJECTS, "feat")
    corners = [[[20, 20, 100, 100]] * len(own) for own in OBJECTS]
    boxes = each(tmp_path / "x_box", NUMBERS.values(), corners)
    assert prepare(*source, objects=objects, boxes=boxes).fingerprint == data.fingerprint
    with pytest.raises(MmcapError, match=r"size of 101\.jpg.*--image-size"):
        prepare(objects=objects, boxes=boxes)


@pytest.mark.parametrize("cut", [1, 12, 44])  # without 12, the row decodes to narrower features
def test_a_cut_tsv_row_is_named_and_skipped_only_on_request(prepare, tmp_path, cut):
    lines = tsv_lines()
    file = write(tmp_path / "f.tsv", [*lines[:2], lines[0][:-cut], *lines[2:]])
    with pytest.raises(MmcapError, match=r"f\.tsv, line 3: the row of image 101 is damaged"):
        prepare(objects=file)
    data = prepare(objects=file, skip_damaged=True)
    assert_array_equal(data.arrays["object_features"], np.concatenate(OBJECTS))


def test_a_tsv_has_no_scores_to_order_by_and_trains_in_file_order(prepare, tmp_path, capsys):
    data = prepare(objects=write(tmp_path / "f.tsv", tsv_lines()))
    overrides = TINY | {"train.max_epochs": 1, "data.min_count": 1, "data.max_objects": 2}
    with pytest.raises(MmcapError, match=r"needs the objects' scores.*object_order=file"):
        mmcap.train("mat/mat_adam", data.path, tmp_path / "run", overrides)
    in_order = overrides | {"data.object_order": "file"}
    mmcap.train("mat/mat_adam", data.path, tmp_path / "run", in_order)
    assert "up to 3 objects and no scores" in capsys.readouterr().err
    assert mmcap.evaluate(tmp_path / "run", "test")["images"] == 2


def test_detections_are_pooled_by_their_overlap(prepare, tmp_path):
    found = [{"image_id": "102.jpg", "category_id": 3, "score": 0.75, "bbox": [25, 0, 75, 50]}]
    boxes = write(tmp_path / "detections.json", found)
    maps = save_npy(tmp_path / "maps.npy", MAPS.astype(np.float32))
    data = prepare(objects=maps, boxes=boxes, image_size=(100, 100))
    assert data.arrays["object_offsets"].tolist() == [0, 0, *[1] * 11]
    left, right = MAPS[1, 0].astype(float)
    assert_allclose(data.arrays["object_features"], [(left + 2 * right) / 3], atol=1e-4)
    assert (data.arrays["object_scores"][0], data.origin.ground_truth_boxes) == (0.75, False)


def pickled(path):
    path.write_bytes(pickle.dumps(KEYED))
    return path


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: each(p / "f", NAMES[1:], VECTORS[1:]), r"1 of 12 images: 101\.jpg"),
        (lambda p: each(p / "f", NAMES, [*VECTORS[1:], [1.0]]), r"\[1\] for 112"),
        (lambda p: each(each(p / "f", NAMES, VECTORS), NAMES[:1], VECTORS[:1], "z"), "repeats 101"),
        (lambda p: each(p / "f", NAMES, np.ones((12, 3, 3, 3))), "either end"),
        (lambda p: save_npy(p / "f.npy", VECTORS[1:]), "it has 11 for 12 images"),
        (lambda p: save_mat(p / "f.mat", VECTORS[1:], new=True), r"\(11, 5\), and there are 12"),
        (lambda p: save_npz(p / "f.npz", {"features": [{}] * 12}), "Python objects"),
        (lambda p: save_hdf5(p / "f.h5", BACKWARDS | {"features": VECTORS * np.inf}), "NaN"),
        (lambda p: write(p / "f.h5", "text"), "as HDF5"),
        (lambda p: write(p / "f.mat", "text"), "as a MATLAB file"),
        (lambda p: pickled(p / "f.pth"), "pickles"),
    ],
)
def test_a_fault_in_the_features_is_named_and_nothing_is_written(prepare, tmp_path, make, message):
    with pytest.raises(MmcapError, match=message):
        prepare(features=make(tmp_path))
    assert not list(tmp_path.glob("*data*"))


def test_the_real_features_and_objects_are_joined(real, tmp_path):
    folder = real / "flickr8k/features"
    printed = invoke(
        *("prepare", "table", folder / "images.txt", "--out", tmp_path / "all"),
        *("--features", folder / "dinov2-small.npy", "--extractor", "dinov2-small"),
        *("--objects", folder / "dinov2-small-objects.npz"),
    )
    objects = len(np.load(folder / "dinov2-small-objects.npz")["scores"])
    assert printed.splitlines()[-2:] == [
        "features: width 384, from dinov2-small",
        f"objects: {objects:,} of width 384",
    ]
    names = write(tmp_path / "first.txt", (folder / "images.txt").read_text().split()[:100])
    first = {"features": folder / "resnet50-first100.npy", "feature_ids": names}
    manifest = mmcap.prepare("table", names, tmp_path / "first", **first)
    assert manifest["arrays"]["image"]["shape"] == [100, 2048]


def test_the_real_boxes_are_read(real, prepare, tmp_path):
    folder = real / "flickr8k/features"
    maps = save_npy(tmp_path / "flickr.npy", np.ones((8091, 2, 2, 1)))
    boxes = {"boxes": folder / "detections.json", "image_size": (224, 224)}
    data = prepare("table", folder / "images.txt", objects=maps, **boxes)
    assert len(data.arrays["object_boxes"]) == len(json.loads(boxes["boxes"].read_text()))
    # Each image's first object in the published archive is its best detection.
    known = np.load(folder / "dinov2-small-objects.npz")
    assert_allclose(data.arrays["object_boxes"][0], known["boxes"][0], atol=1e-3)

    file = real / "coco/annotations/instances_val2017.json"
    maps = save_npy(tmp_path / "coco.npy", np.ones((79, 2, 2, 1)))
    data = prepare("coco", real / "coco", objects=maps, boxes=file)
    single = [a for a in json.loads(file.read_text())["annotations"] if not a["iscrowd"]]
    assert sorted(data.arrays["object_labels"]) == sorted(a["category_id"] for a in single)
    assert 0.99 < data.arrays["object_boxes"].max() < 1.001
