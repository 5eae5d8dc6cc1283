"""Input past a limit is refused before it costs memory, and no input ends in a traceback."""

import gzip
import shutil
import tracemalloc
import zipfile
from contextlib import suppress
from io import BytesIO

import formats
import h5py
import numpy as np
import pytest
import scipy.io
from formats import NAMES, VECTORS, write
from hypothesis import given
from hypothesis import strategies as st

import mmcap
from mmcap import MmcapError
from mmcap.config.loading import load_config
from mmcap.data.store import Store
from mmcap.io import limits
from mmcap.text.ptb import tokenize


def sparse(path, size):
    with path.open("wb") as file:
        file.truncate(size)
    return path


def bomb(path):
    path.write_bytes(gzip.compress(b"a\n" * 2**22) * 100)
    return path


def npy_header(shape):
    file = BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


def declared(path, shape, name="features"):
    """A file that claims an array of this shape, and holds none of it."""
    if path.suffix == ".npy":
        path.write_bytes(npy_header(shape))
    elif path.suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(f"{name}.npy", npy_header(shape))
    else:
        with h5py.File(path, "w") as file:
            file.create_dataset(name, shape, "f4", chunks=True)
    return path


def table(path):
    return mmcap.prepare("table", path, path.parent / "data")


def features(path):
    captions = formats.karpathy(path.parent)
    return mmcap.prepare("karpathy", captions, path.parent / "data", features=path)


LAUGHS = ["a0: &a0 [x, x]", *(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]" for n in range(18))]
DEEP = ["a0: &a0 [x]", *(f"a{n + 1}: &a{n + 1} [*a{n}]" for n in range(99))]
PAST_A_LIMIT = {
    "caption": lambda p: table(write(p / "t.csv", "a.jpg," + "x" * (limits.CAPTION + 1))),
    "line": lambda p: table(write(p / "t.csv", "x" * (limits.LINE + 1))),
    "endless line": lambda p: table(sparse(p / "t.csv", limits.TEXT_FILE)),
    "file": lambda p: table(sparse(p / "t.json", limits.TEXT_FILE + 1)),
    "gzip": lambda p: table(bomb(p / "t.csv.gz")),
    "tar member": lambda p: table(
        formats.write_tar(p / "t.tar.gz", {"a.txt": bytes(limits.IMAGE_TEXT + 1)})
    ),
    "json nesting": lambda p: table(write(p / "t.json", "[" * 100_000)),
    "result": lambda p: mmcap.score(write(p / "r", "x " * limits.CAPTION), write(p / "s", "x")),
    "yaml size": lambda p: load_config(write(p / "c.yaml", "#" * (limits.YAML_FILE + 1))),
    "yaml nesting": lambda p: load_config(write(p / "c.yaml", "a: " + "[" * 10_000)),
    "yaml aliases": lambda p: load_config(write(p / "c.yaml", LAUGHS)),
    "yaml nesting by aliases": lambda p: load_config(write(p / "c.yaml", DEEP)),
    "yaml cycle": lambda p: load_config(write(p / "c.yaml", "seed: &a [*a]")),
    "npy": lambda p: features(declared(p / "f.npy", (12, 10**12))),
    "npz": lambda p: features(declared(p / "f.npz", (10**12, 4))),
    "hdf5": lambda p: features(declared(p / "f.h5", (12, 10**5, 10**5))),
    "mat": lambda p: features(declared(p / "f.mat", (12, 10**10), "feats")),
    "tsv": lambda p: features(sparse(p / "f.tsv", 10**9)),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_in_little_memory(case, tmp_path):
    tracemalloc.start()
    try:
        with pytest.raises(MmcapError, match=r"\blimit\b(?!_)"):
            PAST_A_LIMIT[case](tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200e6


def test_input_at_the_limits_is_read(tmp_path):
    caption = "x," * (limits.CAPTION // 2)
    table(write(tmp_path / "t.tsv", f"a.jpg\t{caption}"))
    assert Store(tmp_path / "data").split("train").captions("en") == [[caption]]
    assert tokenize(caption) == ["x"] * (limits.CAPTION // 2)
    shared = write(tmp_path / "c.yaml", "train: {batch_size: &n 7, patience: *n}")
    assert load_config(shared).train.patience == 7


PIECES = [b"", b'"', b",", b"\t", b"\n", b"\r", b"\0", b"\xff", b"[", b"{", b"null", b"-1", b"#0"]
PIECES += [b"1e999", b"9" * 30, b"[]", b"{}", b"true", b": ", b"*", b"&", b"!", b"<", b"../", b"?"]
EDITS = st.lists(
    st.tuples(
        st.integers(0, 10**6),
        st.integers(0, 10**6),
        st.sampled_from([0, 0, 1, 1, 3, 9, 10**6]),
        st.sampled_from(PIECES) | st.binary(max_size=3),
    ),
    min_size=1,
    max_size=3,
)


def read_damaged(folder, edits, read):
    """Splice the edits into the folder's files. Reading them may end in our own error only."""
    originals = {file: file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}
    files = list(originals)
    for choice, place, length, piece in edits:
        content = (file := files[choice % len(files)]).read_bytes()
        place = place * 7919 % (len(content) + 1)
        file.write_bytes(content[:place] + piece + content[place + length :])
    try:
        with suppress(MmcapError):
            read()
    finally:
        for file, content in originals.items():
            file.write_bytes(content)


def vectors_in(name, save):
    def write_source(folder):
        save(folder / name)
        return folder / name

    return write_source


WRITERS = {
    "flickr": formats.flickr,
    "flickr kaggle": formats.kaggle30k,
    "multi30k": formats.multi30k,
    "coco": formats.coco,
    "karpathy": formats.karpathy,
    "iapr": formats.iapr,
    "groundedtranslation": formats.grounded,
    "table": formats.table,
    "table jsonl": formats.json_lines,
    "imagefolder": formats.imagefolder,
    "sidecars": formats.sidecars,
    "webdataset": formats.webdataset,
    "parquet": formats.parquet,
    "table blip": formats.blip,
    "table by id": lambda folder: write(folder / "refs.json", formats.TEXTS),
    "features npy": vectors_in("f.npy", lambda p: np.save(p, VECTORS)),
    "features mat": vectors_in("f.mat", lambda p: scipy.io.savemat(p, {"feats": VECTORS})),
    "objects npz": vectors_in("f.npz", lambda p: np.savez(p, image_id=NAMES, features=VECTORS)),
    "objects tsv": vectors_in(
        "f.tsv", lambda p: write(p, [formats.tsv_line(n, [[0] * 4], [[1]]) for n in NAMES])
    ),
    "boxes": lambda folder: write(folder / "instances.json", formats.instances()),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_no_damage_to_a_source_ends_in_a_traceback(kind, tmp_path):
    (folder := tmp_path / "in").mkdir()
    format, path, options = kind.split()[0], WRITERS[kind](folder), {}
    if format in ("features", "objects", "boxes"):
        np.save(maps := tmp_path / "maps.npy", np.ones((12, 2, 2, 1)))
        options = {"objects": maps} | {format: path}
        format, path = "karpathy", formats.karpathy(tmp_path)

    def read():
        mmcap.prepare(format, path, tmp_path / "data", overwrite=True, **options)
        assert Store(tmp_path / "data").all_splits()

    read()
    given(EDITS)(lambda edits: read_damaged(folder, edits, read))()


def test_no_damage_to_a_config_or_a_data_set_ends_in_a_traceback(tmp_path):
    (folder := tmp_path / "config").mkdir()
    config = shutil.copy(mmcap.config.loading.locate("coco/mat"), folder)
    given(EDITS)(lambda edits: read_damaged(folder, edits, lambda: load_config(config)))()
    np.savez(objects := tmp_path / "objects.npz", image_id=NAMES, features=VECTORS)
    mmcap.prepare(
        "karpathy", formats.karpathy(tmp_path), data := tmp_path / "data", objects=objects
    )
    given(EDITS)(lambda edits: read_damaged(data, edits, lambda: mmcap.inspect(data)))()
