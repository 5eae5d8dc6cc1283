import json
import shutil
from functools import partial

import formats
import numpy as np
import pytest
import scipy.io
from formats import GERMAN, NAMES, NUMBERS, PARTS, TEXTS, VECTORS, write
from helpers import TINY, invoke
from numpy.testing import assert_array_equal

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Store
from mmcap.ingest.tfds import library

NAMED = {
    "flickr": formats.flickr,
    "flickr kaggle8k": formats.kaggle8k,
    "flickr kaggle30k": formats.kaggle30k,
    "multi30k": formats.multi30k,
    "karpathy": formats.karpathy,
    "iapr": formats.iapr,
    "groundedtranslation": formats.grounded,
    "table csv": formats.table,
    "table tsv": partial(formats.table, suffix="tsv", delimiter="\t"),
    "table jsonl": formats.json_lines,
}
IN_FOLDERS = {  # their ids start with a folder or a shard
    "table imagefolder": formats.imagefolder,
    "table sidecars": formats.sidecars,
    "table webdataset": formats.webdataset,
    "webdataset gzipped": partial(formats.webdataset, suffix="tar.gz"),
    "table parquet": formats.parquet,
    "table blip": formats.blip,
}
NUMBERED = {"coco": formats.coco, "karpathy coco": partial(formats.karpathy, cocoid=True)}


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    np.save(folder / "features.npy", VECTORS[::-1])
    write(folder / "images.txt", NAMES[::-1])
    return folder


@pytest.fixture(scope="module")
def coco_captions(tmp_path_factory):
    pytest.importorskip("tensorflow_datasets")
    return formats.tfds(tmp_path_factory.mktemp("tfds"))


def prepared(format, path, out, **options):
    mmcap.prepare(format, path, out, **options)
    return Store(out)


def sizes(data):
    return {split.name: len(split) for split in data.all_splits()}


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    def train_and_evaluate(data):
        run = tmp_path_factory.mktemp("run")
        mmcap.train("elliott/mlm", data.path, run, TINY | {"train.max_epochs": 1})
        return mmcap.evaluate(run, "test")

    return train_and_evaluate


@pytest.fixture(scope="module")
def reference(features, pipeline, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    data = prepared("flickr", formats.flickr(folder), folder / "data", features=features)
    return data, pipeline(data)


@pytest.mark.parametrize("kind", [*NAMED, *NUMBERED, "tfds", "groundedtranslation h5"])
def test_every_format_gives_the_same_data_set_and_scores(
    kind, features, reference, pipeline, request, tmp_path
):
    if kind == "tfds":
        path = request.getfixturevalue("coco_captions")
    else:
        path = (NAMED | NUMBERED).get(kind, formats.grounded_h5)(tmp_path / "source")
    own = None if kind.endswith("h5") else features
    data = prepared(kind.split()[0], path, tmp_path / "data", features=own)
    for split, names in PARTS.items():
        assert data.split(split).captions("en") == [[TEXTS[name]] for name in names]
    assert_array_equal(data.arrays["image"], VECTORS)
    if kind in NAMED:
        assert data.fingerprint == reference[0].fingerprint
    elif own:
        assert data.split("val").ids == [109, 110]
    assert pipeline(data) == reference[1]


@pytest.mark.parametrize("kind", IN_FOLDERS)
def test_every_folder_layout_gives_the_same_captions_and_features(kind, features, tmp_path):
    path = IN_FOLDERS[kind](tmp_path / "source")
    data = prepared(kind.split()[0], path, tmp_path / "data", features=features)
    for split, names in PARTS.items():
        assert data.split(split).captions("en") == [[TEXTS[name]] for name in names]
    assert_array_equal(data.arrays["image"], VECTORS)


@pytest.mark.parametrize("kind", [*NAMED, *NUMBERED, *IN_FOLDERS, "tfds", "groundedtranslation h5"])
def test_whatever_prepare_reads_serves_as_references(kind, request, tmp_path):
    if kind == "tfds":
        path = request.getfixturevalue("coco_captions")
    else:
        path = (NAMED | NUMBERED | IN_FOLDERS).get(kind, formats.grounded_h5)(tmp_path / "source")
    ids = prepared(kind.split()[0], path, tmp_path / "data").split("val").ids
    # Of the 8 words, only "bird" is not in its reference.
    results = dict(zip(ids, ["a bär big dog", "a bär big bird"], strict=True))
    for format in (None, kind.split()[0]):
        scores = mmcap.score(results, path, format=format, metrics="bleu1")
        assert (scores["bleu1"], scores["images"]) == (pytest.approx(87.5), 2)


def test_a_source_without_splits_is_split_by_image_seed_and_not_by_order(tmp_path):
    rows = [(f"{image}.jpg", f"caption {n}") for image in range(50) for n in range(3)]

    def validation_data(name, rows, **options):
        file = formats.write_csv(tmp_path / f"{name}.csv", [("image", "caption"), *rows])
        data = prepared("table", file, tmp_path / name, **options)
        assert sizes(data) == {"train": 40, "val": 5, "test": 5}
        return [sorted(data.split(split).ids) for split in ("val", "test")]

    assert (
        validation_data("a", rows)
        == validation_data("b", rows[::-1])
        != validation_data("c", rows, seed=1)
    )
    assert sizes(prepared("table", tmp_path / "a.csv", tmp_path / "d", split="Dev")) == {"val": 50}


def test_karpathy_keeps_restval_or_trains_on_tokens_if_asked(tmp_path):
    file = formats.karpathy(tmp_path)
    data = prepared("karpathy", file, tmp_path / "data", keep_restval=True, tokens=True)
    assert sizes(data) == {"train": 7, "val": 2, "test": 2, "restval": 1}
    assert data.split("train").captions("en")[0] == ["a b"]
    assert data.split("test").captions("en")[0] == [TEXTS["111.jpg"]]


def test_columns_follow_imgid_only_where_it_is_the_position(tmp_path):
    file = formats.karpathy(tmp_path / "in")
    scipy.io.savemat(tmp_path / "in/vgg_feats.mat", {"feats": VECTORS.T})
    assert_array_equal(prepared("karpathy", file.parent, tmp_path / "a").arrays["image"], VECTORS)
    write(file, file.read_text().replace('"imgid": 8', '"imgid": 7'))
    with pytest.raises(MmcapError, match=r"imgid of 109\.jpg is not its position.*--feature-ids"):
        prepared("karpathy", file.parent, tmp_path / "b")


def test_iapr_joins_languages_by_id_and_draws_a_validation_split(tmp_path, capsys):
    folder = formats.iapr(tmp_path / "in", german=True)
    (folder / "iaprtc12_val_list.txt").unlink()
    (folder / "annotations_complete_ger/00/111.ger").unlink()
    data = prepared("iapr", folder, tmp_path / "a")
    assert sizes(data) == {"train": 6, "val": 2, "test": 2}
    assert "Published splits differ" in capsys.readouterr().err
    assert data.split("test").texts == [
        {"en": [TEXTS["111.jpg"]]},
        {"de": [GERMAN["112.jpg"]], "en": [TEXTS["112.jpg"]]},
    ]
    whole = prepared("iapr", folder, tmp_path / "b", all_clauses=True)
    assert whole.split("test").captions("en")[0] == [TEXTS["111.jpg"] + "; a wall"]


def test_images_that_lack_a_language_are_left_out_where_it_is_needed(tmp_path, features):
    folder = formats.iapr(tmp_path / "in", german=True)
    for number in (101, 111):
        (folder / f"annotations_complete_eng/00/{number}.eng").unlink()
    data = prepared("iapr", folder, tmp_path / "data", features=features)
    assert data.split("train").having("en").rows.tolist() == list(range(1, 8))
    mmcap.train("elliott/mlm", data.path, tmp_path / "run", TINY | {"train.max_epochs": 1})
    assert mmcap.evaluate(tmp_path / "run", "test", metrics=["bleu4"])["images"] == 1
    assert len(mmcap.generate(tmp_path / "run", "test")) == 2


@pytest.mark.parametrize("write_one", [formats.grounded, formats.grounded_h5])
def test_groundedtranslation_has_a_folder_for_each_language(write_one, tmp_path):
    write_one(tmp_path / "in/iaprtc12_eng")
    write_one(tmp_path / "in/iaprtc12_ger", GERMAN)
    scipy.io.savemat(tmp_path / "in/iaprtc12_eng/vgg_feats.mat", {"feats": VECTORS.T})
    data = prepared("groundedtranslation", tmp_path / "in", tmp_path / "both")
    assert data.split("val").texts[0] == {"en": [TEXTS["109.jpg"]], "de": [GERMAN["109.jpg"]]}
    assert_array_equal(data.arrays["image"], VECTORS)
    one = prepared("groundedtranslation", tmp_path / "in/iaprtc12_ger", tmp_path / "one")
    assert one.languages == ["de"]


def test_two_h5_files_in_different_orders_are_refused(tmp_path):
    formats.grounded_h5(tmp_path / "in/iaprtc12_eng")
    formats.grounded_h5(tmp_path / "in/iaprtc12_ger", GERMAN, VECTORS[[0, 2, 1, *range(3, 12)]])
    with pytest.raises(MmcapError, match="differ in train/000001"):
        prepared("groundedtranslation", tmp_path / "in", tmp_path / "data")


def test_images_without_captions_are_prepared_and_captioned(tmp_path, features):
    folder = formats.coco(tmp_path / "in")
    test = folder / "annotations/captions_test2014.json"
    images = json.loads(test.read_text())["images"]
    write(test.with_name("image_info_test2014.json"), {"images": images[:1]})
    write(test.with_name("image_info_test-dev2015.json"), {"images": images[1:]})
    test.unlink()
    data = prepared("coco", folder, tmp_path / "data", features=features)
    assert sizes(data) == {"train": 8, "val": 2, "test": 1, "test_dev2015": 1}
    run = tmp_path / "run"
    mmcap.train("elliott/mlm", data.path, run, TINY | {"train.max_epochs": 1})
    assert [result["image_id"] for result in mmcap.generate(run, "test_dev2015")] == [112]
    with pytest.raises(MmcapError, match="mmcap generate"):
        mmcap.evaluate(run, "test")
    listed = prepared("table", features / "images.txt", tmp_path / "new", features=features)
    assert len(mmcap.generate(run, "test", data=listed.path)) == len(NAMES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["images"].pop(), "not among its images: 110"),
        (lambda c: c["images"].append(c["images"][0] | {"file_name": "x.jpg"}), "twice: 109"),
        (lambda c: c["annotations"][1].pop("caption"), r"annotations\.1\.caption is missing"),
        (lambda c: c["annotations"][0].update(image_id=1.5), r"annotations\.0\.image_id"),
    ],
)
def test_a_fault_in_coco_json_is_named(tmp_path, change, message):
    file = formats.coco(tmp_path) / "annotations/captions_val2014.json"
    change(content := json.loads(file.read_text()))
    with pytest.raises(MmcapError, match=message):
        prepared("coco", write(file, content), tmp_path / "data")


def test_two_years_of_coco_are_not_mixed(tmp_path):
    folder = formats.coco(tmp_path) / "annotations"
    shutil.copy(folder / "captions_val2014.json", folder / "captions_train2017.json")
    with pytest.raises(MmcapError, match="2014, 2017"):
        prepared("coco", tmp_path, tmp_path / "data")


def test_coco_and_tfds_boxes_are_stored_alike(coco_captions, tmp_path):
    grids = np.random.default_rng(0).normal(size=(len(NAMES), 2, 2, 3)).astype(np.float32)
    np.savez(tmp_path / "maps.npz", image_id=[*NUMBERS.values()], features=grids)
    options = {"objects": tmp_path / "maps.npz"}
    first = prepared("tfds", coco_captions, tmp_path / "a", boxes=coco_captions, **options)
    boxes = write(tmp_path / "instances.json", formats.instances())
    second = prepared("coco", formats.coco(tmp_path), tmp_path / "b", boxes=boxes, **options)
    assert first.fingerprint == second.fingerprint
    assert first.origin.ground_truth_boxes
    assert_array_equal(first.arrays["object_boxes"], [[0.5, 0, 1, 0.5]] * len(NAMES))
    assert_array_equal(first.arrays["object_labels"], [18] * len(NAMES))
    np.testing.assert_allclose(first.arrays["object_features"], grids[:, 0, 1], atol=1e-4)


def test_a_data_set_written_for_tfds_loads_there_and_comes_back(data, tmp_path):
    pytest.importorskip("tensorflow_datasets")
    assert "val: 20 examples" in invoke("to-tfds", data, "--out", tmp_path / "tfds")
    ours = Store(data)
    with library() as tfds:
        builder = tfds.builder_from_directory(tmp_path / "tfds")
        examples = list(builder.as_dataset(split="val").as_numpy_iterator())
    split = ours.split("val")
    assert [example["image/id"].decode() for example in examples] == split.ids
    assert_array_equal([e["image/features"] for e in examples], ours.arrays["image"][split.rows])
    own = slice(*ours.arrays["object_offsets"][[split.rows[0], split.rows[-1] + 1]])
    found = {k: np.concatenate([e["objects"][k] for e in examples]) for k in ("features", "bbox")}
    assert_array_equal(found["features"], ours.arrays["object_features"][own])
    corners = ours.arrays["object_boxes"][own].astype(np.float32)
    assert_array_equal(found["bbox"], corners[:, [1, 0, 3, 2]])
    back = prepared("tfds", tmp_path / "tfds", tmp_path / "back").split("train")
    assert (back.ids, back.texts) == (ours.split("train").ids, ours.split("train").texts)


def test_a_tfds_folder_cannot_have_a_module_imported(coco_captions, tmp_path):
    copy = shutil.copytree(coco_captions / "coco_captions", tmp_path / "copy")
    file = next(copy.rglob("features.json"))
    write(file, file.read_text().replace("tensorflow_datasets.core.features.text_feature", "this"))
    with pytest.raises(MmcapError, match=r"this\.Text.*not one of TFDS's"):
        prepared("tfds", copy, tmp_path / "data")


@pytest.mark.parametrize(
    ("format", "path", "images", "captions"),
    [
        ("coco", "coco", 79, 395),
        ("coco", "coco/captions_val2017_full.json", 5000, 25014),
        ("karpathy", "samples/dataset_flickr8k_subset.json", 1807, 9035),
        ("flickr", "samples/kaggle_captions.txt", 400, 2000),
        ("table", "samples/kaggle_captions.txt", 400, 2000),
        ("iapr", "samples/iaprtc12", 5, 10),
        ("table", "flickr8k/features/images.txt", 8091, 0),
    ],
)
def test_real_files_are_read_whole(real, tmp_path, format, path, images, captions):
    printed = invoke("prepare", format, real / path, "--out", tmp_path / "data")
    assert printed.splitlines()[0] == f"{images:,} images, {captions:,} captions"


@pytest.mark.parametrize(
    ("format", "sample"),
    [("karpathy", "dataset_flickr8k_subset.json"), ("flickr", "kaggle_captions.txt")],
)
def test_real_samples_hold_flickr8ks_own_captions(real, tmp_path, format, sample):
    own = {}
    for line in (real / "flickr8k/Flickr8k.token.txt").read_text().splitlines():
        own.setdefault(line.split("#")[0], []).append(line.split("\t")[1].strip())
    for split in prepared(format, real / "samples" / sample, tmp_path).all_splits():
        assert split.captions("en") == [own[image] for image in split.ids]
