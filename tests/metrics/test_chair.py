"""CHAIR, on cases worked out by its definition."""

import json

import numpy as np
import pytest
from formats import write
from helpers import invoke

import mmcap
from mmcap import MmcapError
from mmcap.metrics.chair import mentioned

INSTANCES = {
    "images": [{"id": n, "file_name": f"00{n}.jpg"} for n in (1, 2, 3)],
    "categories": [{"id": 1, "name": "person"}, {"id": 18, "name": "dog"}],
    "annotations": [{"image_id": 1, "category_id": 1}, {"image_id": 2, "category_id": 18}],
}
REFERENCES = {1: ["Someone on a sofa."], 2: ["A pet."], 3: ["A wall."]}
CAPTIONS = {1: "Two men on a couch.", 2: "A puppy, a cat and a kitten.", 3: "A wall."}


@pytest.mark.parametrize(
    ("caption", "objects"),
    [
        ("Two women eat hot dogs. A dog waits.", ["person", "hot dog", "dog"]),
        ("A baby elephant near a passenger train", ["elephant", "train"]),
        ("the seat of a toilet by the train tracks", ["toilet"]),
        ("Knives on a dining table, and a wine glass", ["knife", "dining table", "wine glass"]),
        ("a hot, dog", ["dog"]),
        ("a bus and two buses", ["bus"]),  # the authors' scorer takes "bus" for a plural
    ],
)
def test_words_name_objects_as_in_the_authors_scorer(caption, objects):
    assert mentioned(caption) == objects


def test_an_object_is_invented_if_no_annotation_and_no_reference_has_it(tmp_path):
    write(tmp_path / "instances.json", INSTANCES)
    for name, captions in (("results", CAPTIONS), ("references", REFERENCES)):
        rows = [{"image_id": f"00{n}.jpg", "caption": "".join(x)} for n, x in captions.items()]
        write(tmp_path / f"{name}.json", rows)
    files = [
        "--references",
        tmp_path / "references.json",
        "--instances",
        tmp_path / "instances.json",
    ]
    scores = json.loads(invoke("score", tmp_path / "results.json", *files, "--json"))
    assert (scores["chair_s"], scores["chair_i"]) == pytest.approx((100 / 3, 100 * 2 / 5))
    by_id = mmcap.metrics.score(CAPTIONS, REFERENCES, instances=tmp_path / "instances.json")
    assert by_id["chair_i"] == scores["chair_i"]


def test_it_says_what_it_lacks(tmp_path):
    write(path := tmp_path / "instances.json", INSTANCES)
    assert "--instances" in mmcap.score(CAPTIONS, REFERENCES, metrics="chair_s")["chair_s_error"]
    lacking = mmcap.score({7: "A dog."}, {7: ["A dog."]}, metrics="chair_i", instances=path)
    assert "lack 1 of the images: 7" in lacking["chair_i_error"]
    german = mmcap.score(CAPTIONS, REFERENCES, lang="de", metrics="chair_i", instances=path)
    assert "English" in german["chair_i_error"]
    write(path, {"images": [], "annotations": []})
    with pytest.raises(MmcapError, match=r"instance annotations.*categories"):
        mmcap.score(CAPTIONS, REFERENCES, instances=path)


def test_evaluate_scores_a_run_by_it(tmp_path):
    model = mmcap.load("everyday")
    names = [f"00{n}.jpg" for n in (1, 2, 3)]
    write(tmp_path / "c.json", [{"image_id": x, "caption": "A wall."} for x in names])
    write(tmp_path / "instances.json", INSTANCES)
    np.save(tmp_path / "f.npy", np.random.default_rng(0).normal(0, 768**-0.5, (3, 768)))
    mmcap.prepare(
        "table", tmp_path / "c.json", tmp_path / "data", split="test", features=tmp_path / "f.npy"
    )
    given = {"instances": tmp_path / "instances.json", "metrics": "chair_s,chair_i"}
    found = model.evaluate("test", data=tmp_path / "data", out=tmp_path / "out.json", **given)
    again = mmcap.score(tmp_path / "out.json", tmp_path / "data", **given)
    assert 0 < found["chair_i"] == again["chair_i"]
