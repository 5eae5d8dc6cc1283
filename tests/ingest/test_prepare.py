import gzip
import json
import re
import shutil

import numpy as np
import pytest
from helpers import contents, invoke
from numpy.testing import assert_array_equal

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Store
from mmcap.ingest import store_writer
from mmcap.io.files import read_text

CAPTIONS = (
    'a.jpg#0\tA bär, "big" .\na.jpg#1\tTwo dogs\nb.jpg#0\tA café\nc.jpg#0\tA cat\nx.jpg.1#0\tLost\n'
)


@pytest.fixture
def flickr(tmp_path):
    folder = tmp_path / "flickr"
    folder.mkdir()
    (folder / "Flickr8k.token.txt").write_text(CAPTIONS)
    (folder / "Flickr_8k.trainImages.txt").write_text("b.jpg\na.jpg\n")
    (folder / "Flickr_8k.devImages.txt").write_text("c.jpg\n")
    (folder / "images.txt").write_text("c.jpg\nspare.jpg\na.jpg\nb.jpg\n")
    np.save(folder / "features.npy", np.float16([[3, 3], [np.nan, 0], [1, 1], [2, 2]]))
    np.savez(
        folder / "objects.npz", image_id=["a.jpg", "c.jpg", "a.jpg"], features=[[1.0], [3], [2]]
    )
    return folder


def prepare(folder, name="data", **options):
    out = folder.parent / name
    mmcap.prepare("flickr", folder, out, features=folder, objects=folder / "objects.npz", **options)
    return Store(out)


def test_captions_meet_features_by_id(flickr):
    data = prepare(flickr)
    train = data.split("train")
    assert train.ids == ["b.jpg", "a.jpg"]
    assert train.captions("en") == [["A café"], ['A bär, "big" .', "Two dogs"]]
    assert_array_equal(data.arrays["image"], [[2, 2], [1, 1], [3, 3]])
    assert_array_equal(data.arrays["object_offsets"], [0, 0, 2, 3])
    assert_array_equal(data.arrays["object_features"], [[1], [2], [3]])
    assert data.split("val").rows.tolist() == [2]


def test_the_command_prints_totals_and_then_splits(flickr, tmp_path):
    printed = invoke(
        "prepare", "flickr", flickr, "--features", flickr, "--lang", "de", "--out", tmp_path / "d"
    )
    assert printed.splitlines() == [
        "3 images, 4 captions",
        "train: 2 images, 3 captions (an image: de 1.5)",
        "val: 1 images, 1 captions (an image: de 1)",
        "features: width 2",
    ]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", " \n\n").rstrip().encode(),
        lambda text: text.replace("\t", "  ").encode(),
        lambda text: re.sub("(.*)\t(.*)", r'"\1";"\2"', text.replace('"', '""')).encode(),
        lambda text: (("image\tcaption\n" if "#" in text else "") + text).encode(),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(flickr, save):
    clean = prepare(flickr, "clean")
    for file in flickr.glob("*.txt"):
        file.write_bytes(save(file.read_text()))
    assert prepare(flickr).fingerprint == clean.fingerprint


def test_an_empty_caption_is_left_out_and_counted(flickr, capsys):
    clean = prepare(flickr, "clean")
    (flickr / "Flickr8k.token.txt").write_text(CAPTIONS + "a.jpg#2\t")
    assert prepare(flickr).fingerprint == clean.fingerprint
    assert "left out 1 empty captions" in capsys.readouterr().err


def test_feature_ids_may_have_a_folder_or_lack_the_extension(flickr):
    clean = prepare(flickr, "clean")
    (flickr / "images.txt").write_text("photos/c.jpg\nspare\na\nb.JPG\n")
    assert prepare(flickr).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("images.txt", "c.jpg\nspare.jpg\nz.jpg\nb.jpg", "no features for 1 of 3 images: a.jpg"),
        ("images.txt", "c.jpg\nb.jpg\na.jpg\nb.jpg", "repeats b.jpg"),
        ("images.txt", "c.jpg\na.jpg\nspare.jpg\nb.jpg", "NaN or infinite values for a.jpg"),
        ("images.txt", "c.jpg\na.jpg\nb.jpg", "4 rows but .* lists 3 images"),
        ("Flickr_8k.devImages.txt", "c.jpg\nq.jpg", "no caption .*: q.jpg"),
        ("Flickr_8k.devImages.txt", "c.jpg\nc.jpg", r"twice: c.jpg \(val\)"),
        ("Flickr8k.token.txt", CAPTIONS + "stray words", "line 6"),
        ("Flickr8k.token.txt", CAPTIONS.replace("\n", "\tit is seen\n"), "3: 'it is seen'"),
        ("Flickr_8k.devImages.txt", "\n", "devImages.txt is empty"),
        ("features.npy", "not an array", "as a .npy array"),
        ("features.npy", np.zeros(4), r"shape \(4,\)"),
        ("features.npy", np.full((4, 2), 1e300), "NaN or infinite"),
        ("features.npy", np.array([{}] * 4), "as a .npy array"),
        ("objects.npz", "not an archive", "as a .npz"),
        ("objects.npz", {"image_id": ["a.jpg"]}, "lacks features"),
        ("objects.npz", {"image_id": ["z.jpg"], "features": [[1]]}, "no image_id .*z.jpg"),
        (
            "objects.npz",
            {"image_id": ["c.jpg"], "features": [[np.inf]]},
            "infinite values for c.jpg",
        ),
        ("objects.npz", {"image_id": ["c.jpg"], "features": [[1]], "scores": [1, 1]}, "scores in"),
        (
            "objects.npz",
            {"image_id": ["c.jpg"], "features": [[1]], "boxes": [[0, 0, 50, 9]]},
            "pixels",
        ),
    ],
)
def test_a_fault_is_named_and_nothing_is_written(flickr, name, content, message):
    if isinstance(content, str):
        (flickr / name).write_text(content)
    elif isinstance(content, dict):
        np.savez(flickr / name, **content)
    else:
        np.save(flickr / name, content)
    with pytest.raises(MmcapError, match=message):
        prepare(flickr)
    assert list(flickr.parent.iterdir()) == [flickr]


def test_only_a_data_set_is_overwritten_and_only_when_asked(flickr):
    first = prepare(flickr)
    with pytest.raises(MmcapError, match="--overwrite"):
        prepare(flickr)
    assert prepare(flickr, lang="de", overwrite=True).fingerprint != first.fingerprint
    (first.path / "notes.txt").write_text("mine")
    before = contents(flickr.parent)
    with pytest.raises(MmcapError, match=r"notes\.txt"):
        prepare(flickr, overwrite=True)
    with pytest.raises(MmcapError, match="not an mmcap data set"):
        prepare(flickr, "flickr", overwrite=True)
    assert contents(flickr.parent) == before


def test_a_failed_write_leaves_the_old_data_set(flickr, monkeypatch):
    prepare(flickr)
    before = contents(flickr.parent)

    def disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(store_writer, "write_versioned", disk_full)
    with pytest.raises(OSError, match="No space"):
        prepare(flickr, lang="de", overwrite=True)
    assert contents(flickr.parent) == before


def test_a_newer_format_is_refused_by_version(flickr):
    manifest = prepare(flickr).path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(MmcapError, match=r"version 99.*Upgrade"):
        Store(manifest.parent)


@pytest.fixture
def repository(tmp_path):
    files = {
        "task1/image_splits/test_2016_flickr.txt": "1.jpg\n2.jpg\n",
        "task1/image_splits/test_2017_mscoco.txt": "3.jpg#41\n",
        "task1/raw/test_2016_flickr.cs.gz": "pes\nkočka\u2028spí\n",
        "task1/raw/test_2016_flickr.fr.gz": "chien\nchat\n\n",
        "task1/raw/test_2017_mscoco.fr.gz": "oiseau\n",
        "task2/image_splits/train_images.txt": "1.jpg\n",
        "task2/image_splits/test_2017_images.txt": "9.jpg\n",
        "task2/raw/train.2.de.gz": "zwei\tdrei\n",
        "task2/raw/train.1.de.gz": "eins\n",
    }
    for name, text in files.items():
        path = tmp_path / "clone/data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return tmp_path / "clone"


def test_multi30k_splits_and_languages_are_discovered(repository, tmp_path):
    for task in (1, 2):
        mmcap.prepare("multi30k", repository, tmp_path / str(task), task=task)
    first, second = Store(tmp_path / "1"), Store(tmp_path / "2")
    assert first.languages == ["cs", "fr"]
    assert first.split("test").captions("cs") == [["pes"], ["kočka\u2028spí"]]
    assert first.split("test_2017_mscoco").ids == ["3.jpg"]
    assert second.split("train").captions("de") == [["eins", "zwei\tdrei"]]
    with pytest.raises(MmcapError, match=r"no 'cs' captions for 3\.jpg"):
        first.split("test_2017_mscoco").captions("cs")


def test_multi30k_needs_its_task_named_and_its_lines_aligned(repository, tmp_path):
    with pytest.raises(MmcapError, match="--task 1"):
        mmcap.prepare("multi30k", repository, tmp_path / "out")
    shutil.rmtree(repository / "data/task2")
    (repository / "data/task1/raw/test_2016_flickr.en").write_text("dog\n")
    with pytest.raises(MmcapError, match=r"flickr\.en has 1 lines but .* has 2 images"):
        mmcap.prepare("multi30k", repository, tmp_path / "out")


@pytest.mark.parametrize(
    ("format", "folder", "task", "images", "captions"),
    [
        ("flickr", "flickr8k", None, [6000, 1000, 1000], {"en": 5}),
        (
            "multi30k",
            "multi30k",
            1,
            [29000, 1014, 1000],
            dict.fromkeys(["cs", "de", "en", "fr"], 1),
        ),
        ("multi30k", "multi30k", 2, [29000, 1014, 1000], {"de": 5, "en": 5}),
        ("multi30k", "multi8k", 2, [5528, 934, 929], {"de": 5, "en": 5}),
    ],
)
def test_real_data_has_its_published_counts(real, tmp_path, format, folder, task, images, captions):
    assert mmcap.prepare(format, real / folder, tmp_path, task=task)["splits"] == [
        {"name": name, "images": n, "captions": {lang: each * n for lang, each in captions.items()}}
        for name, n in zip(["train", "val", "test"], images, strict=True)
    ]


def test_real_text_is_decoded_as_it_was_written(real):
    for file in real.glob("multi*/task*/raw/*.gz"):
        assert read_text(file) == gzip.decompress(file.read_bytes()).decode()
