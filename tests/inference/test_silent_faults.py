"""Situations that could end in a wrong number. Each is refused, warned of, or handled."""

import json
import shutil

import numpy as np
import pytest
from formats import write, write_csv
from helpers import ROOT, TINY, invoke, metrics_of

import mmcap
from mmcap import MmcapError
from mmcap.data.batches import by_length
from mmcap.data.store import Store
from mmcap.runs.metadata import hashes_of
from mmcap.runs.run import Run

GERMAN = TINY | {"data.target": "de"}
BRIEF = GERMAN | {"train.max_epochs": 1}
CASES = ROOT / "tests/languages"


def table_of(data, path, change=lambda split, number, texts: texts):
    """The data set's captions as a table, with each image's changed by a function."""
    rows = [("image", "split", "lang", "caption")]
    for split in Store(data).all_splits():
        for number, (image, texts) in enumerate(zip(split.ids, split.texts, strict=True)):
            for lang, own in change(split.name, number, texts).items():
                rows += [(image, split.name, lang, text) for text in own]
    write_csv(path, rows)
    return path


def test_a_run_that_was_trained_on_the_objects_mean_is_always_given_that(scenes, data, tmp_path):
    mmcap.prepare("multi30k", scenes, tmp_path / "objects", objects=scenes / "objects.npz")
    mmcap.train("elliott/mlm", tmp_path / "objects", run := tmp_path / "run", BRIEF)
    own = mmcap.evaluate(run, "test", metrics="perplexity")
    assert mmcap.evaluate(run, "test", data=data, metrics="perplexity") == own
    with pytest.raises(MmcapError, match="records no detector"):
        mmcap.load(run, backbone="dinov2").caption("photo.jpg")


def test_the_objects_mean_in_place_of_image_vectors_is_warned_of(trained, scenes, tmp_path, capsys):
    mmcap.prepare("multi30k", scenes, tmp_path, objects=scenes / "objects.npz")
    mmcap.generate(trained("elliott/mlm"), "test", data=tmp_path)
    assert "whose mean stands in" in capsys.readouterr().err


def test_one_image_with_two_sources_does_not_take_the_sources_from_all(data, tmp_path, capsys):
    def doubled(split, number, texts):
        return texts | {"en": texts["en"] * 2} if number == 0 else texts

    table, random = table_of(data, tmp_path / "c.csv", doubled), np.random.default_rng(0)
    np.save(tmp_path / "features.npy", random.normal(size=(641, 384)))
    np.savez(
        tmp_path / "o.npz", image_id=["scene00000.jpg"], features=np.ones((1, 384)), scores=[1]
    )
    write(tmp_path / "images.txt", [f"scene{number:05}.jpg" for number in range(641)])
    mmcap.prepare("table", table, tmp_path / "data", features=tmp_path, objects=tmp_path / "o.npz")
    scores = mmcap.evaluate(
        "captioner", "test", data=tmp_path / "data", lang="de", beam=1, metrics="bleu1"
    )
    assert "without:source" not in scores["signature"]
    assert scores["bleu1"] > 50
    assert "20 images have one en sentence and 1 have several" in capsys.readouterr().err


def test_a_dozen_images_are_enough_to_select_by_cider(tmp_path):
    write_csv(
        tmp_path / "few.csv", [("image", "caption"), *((f"{n}.jpg", "a dog") for n in range(12))]
    )
    manifest = mmcap.prepare("table", tmp_path / "few.csv", tmp_path / "data")
    assert [split["images"] for split in manifest["splits"]] == [8, 2, 2]


def test_a_run_with_one_validation_image_is_inspected_and_reported(tmp_path, capsys):
    splits = ["train", "train", "val", "test", "test"]
    rows = [(f"{n}.jpg", f"a dog runs {n} miles", split) for n, split in enumerate(splits)]
    write_csv(tmp_path / "few.csv", [("image", "caption", "split"), *rows])
    np.savez(tmp_path / "features.npz", **{row[0]: np.eye(5)[n] for n, row in enumerate(rows)})
    data, run = tmp_path / "data", tmp_path / "run"
    mmcap.prepare("table", tmp_path / "few.csv", data, features=tmp_path / "features.npz")
    keys = TINY | {"train.max_epochs": 1, "train.warmup_steps": 9, "data.min_count": 1}
    with pytest.raises(MmcapError, match=r"Add the key train\.select=perplexity"):
        mmcap.train("elliott/mlm", data, run, keys | {"train.select": "cider"})
    mmcap.train("elliott/mlm", data, run, keys | {"train.select": "perplexity"})
    assert "within its warm-up of 9" in capsys.readouterr().err
    assert "the best is 1, with validation BLEU-4" in invoke("inspect", run)
    mmcap.report(run, tmp_path / "report.html", split="test", metrics="bleu4")
    assert "validation CIDEr" not in (tmp_path / "report.html").read_text()


def test_an_init_that_is_not_used_is_warned_of(trained, data, tmp_path, capsys):
    parent = trained("elliott/mlm")
    for _ in range(2):
        mmcap.train("elliott/mlm", data, tmp_path, BRIEF, init=parent)
    assert "warning" not in capsys.readouterr().err
    mmcap.train("elliott/mlm", data, tmp_path, BRIEF, init="/no/such/run")
    assert "--init /no/such/run is ignored" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["train.label_smoothing", "train.halve_below"])
def test_what_corrupts_self_critical_training_is_refused(trained, data, tmp_path, key):
    overrides = BRIEF | {"train.self_critical": 2, key: 0.1}
    with pytest.raises(MmcapError, match=f"Set {key}="):
        mmcap.train("elliott/mlm", data, tmp_path, overrides, init=trained("elliott/mlm"))


def test_scoring_on_training_images_is_warned_of(trained, scenes, tmp_path, capsys):
    run, other = trained("elliott/mlm"), tmp_path / "other"
    mmcap.pack(run, tmp_path / "packed")
    for split in ("train", "test"):
        mmcap.evaluate(run, split, metrics="bleu1")
    assert "warning" not in capsys.readouterr().err
    texts = scenes / "task1/raw/train.de"
    rows = [(f"scene{n:05}.jpg", text) for n, text in enumerate(texts.read_text().splitlines())]
    write_csv(tmp_path / "c.csv", [("image", "caption"), *rows])
    mmcap.prepare("table", tmp_path / "c.csv", other, lang="de", features=scenes)
    for call in (
        lambda: mmcap.evaluate(tmp_path / "packed", "test", data=other, metrics="bleu1"),
        lambda: mmcap.train("elliott/mlm", other, tmp_path / "tuned", BRIEF, init=run),
        lambda: mmcap.evaluate(tmp_path / "tuned", "test", metrics="bleu1"),
    ):
        call()
        assert "60 of the 60 test images" in capsys.readouterr().err


def test_an_image_is_recognised_under_each_data_sets_spelling():
    for names in (
        [42, "42", "COCO_val2014_000000000042.jpg", "val2014/COCO_val2014_000000000042.jpg"],
        ["1000268201_693b08cb0e.jpg", "1000268201.jpg"],
    ):
        assert len(set(hashes_of(names))) == 1
    assert len(set(hashes_of(["train/0.png", "test/0.png", "0.png", "10.png"]))) == 4


@pytest.mark.parametrize(
    ("name", "lists"),
    [
        ("captioner", ["flickr8k/Flickr_8k.trainImages.txt", "flickr8k/Flickr_8k.testImages.txt"]),
        ("translator-en-de", [f"multi30k/task1/image_splits/{x}.txt" for x in ("train", "val")]),
    ],
)
def test_the_shipped_models_remember_their_training_images(real, name, lists):
    known = Run(ROOT / "checkpoints" / name).training_images()
    trained_on, held_out = (hashes_of((real / path).read_text().split()) for path in lists)
    assert np.isin(trained_on, known).all()
    assert not np.isin(held_out, known).any()


def test_a_changed_array_is_noticed(trained, data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    np.load(copy / "image.npy", mmap_mode="r+")[300:] = 0
    for call in (
        lambda: mmcap.inspect(copy),
        lambda: mmcap.evaluate(trained("elliott/mlm"), "test", data=copy),
        lambda: mmcap.train("elliott/mlm", copy, tmp_path / "run", BRIEF),
    ):
        with pytest.raises(MmcapError, match=r"image\.npy is damaged"):
            call()


def test_another_vocabulary_of_the_same_size_is_noticed(trained, tmp_path):
    run = shutil.copytree(trained("elliott/mlm"), tmp_path / "run")
    words = json.loads((run / "vocabulary.json").read_text())["words"]
    (run / "vocabulary.json").write_text(json.dumps({"words": words[::-1]}))
    for call in (mmcap.inspect, lambda run: mmcap.generate(run, "test")):
        with pytest.raises(MmcapError, match="do not belong together"):
            call(run)


def test_fine_tuning_that_loses_a_language_says_so(data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("mmcap.training.train.fit", lambda *_: 1 / 0)  # it is said before training
    table = table_of(data, tmp_path / "c.csv")
    mmcap.prepare("table", table, tmp_path / "text")
    keys = {"data.source": "de", "data.target": "en", "data.subwords": 5000}
    with pytest.raises(ZeroDivisionError):
        mmcap.train("translator/text", tmp_path / "text", tmp_path / "run", keys, init="captioner")
    assert "writes de, and this run will not" in capsys.readouterr().err


def test_a_run_that_saved_no_training_gives_way_to_the_corrected_command(data, tmp_path):
    with pytest.raises(MmcapError, match="diverged"):
        mmcap.train("elliott/mlm", data, tmp_path / "run", BRIEF | {"train.learning_rate": 1e38})
    (tmp_path / "run/notes.txt").write_text("mine")
    assert mmcap.train("elliott/mlm", data, tmp_path / "run", BRIEF)["epoch"] == 1
    assert (tmp_path / "run.failed-1/notes.txt").read_text() == "mine"


def test_long_captions_are_warned_of_and_can_be_written_whole(tmp_path, capsys):
    case, run = CASES / "xray-reports", tmp_path / "run"
    invoke(
        "prepare",
        "table",
        case / "long.jsonl",
        "--features",
        case / "features.npy",
        "--out",
        tmp_path / "data",
    )
    keys = TINY | {"decode.max_length": 30, "train.max_epochs": 12, "train.batch_size": 8}
    mmcap.train("elliott/mlm", tmp_path / "data", run, keys)
    said = capsys.readouterr().err
    assert said.index("100% of the validation captions have more than") < said.index("epoch 1:")
    for options, cut_off in (((), 100), (("--max-length", 50), 0)):
        printed = invoke("evaluate", run, "--split", "val", "--json", *options)
        assert json.loads(printed)["cut_off"] == cut_off


def test_chinese_is_trained_validated_and_scored_on_characters(tmp_path):
    case, run = CASES / "chinese-training", tmp_path / "run"
    mmcap.prepare(
        "table", case / "captions.csv", tmp_path / "data", lang="zh", features=case / "features.npy"
    )
    best = mmcap.train(
        "elliott/mlm",
        tmp_path / "data",
        run,
        {"train.max_epochs": 15, "train.batch_size": 4, "train.loader": "plain"},
    )
    scores, split = mmcap.evaluate(run, "val"), Store(tmp_path / "data").split("val")
    assert "|tok:char|" in scores["signature"]
    assert scores["bleu4"] == best["val_bleu4"] > 90
    pairs = zip(mmcap.generate(run, "val"), split.captions("zh"), strict=True)
    assert np.mean([result["caption"] + "。" in own for result, own in pairs]) > 0.8
    assert (
        "|tok:none|"
        in json.loads(invoke("evaluate", run, "--split", "val", "--tokenizer", "none", "--json"))[
            "signature"
        ]
    )
    assert metrics_of(run)[0]["val_perplexity"] > 1.2


def test_a_run_from_before_the_tokenisers_keeps_its_own(trained, tmp_path):
    run = shutil.copytree(trained("elliott/mlm"), tmp_path / "run")
    metadata = json.loads((run / "run.json").read_text())
    del metadata["tokenizer"], metadata["scalings"]
    (run / "run.json").write_text(json.dumps(metadata | {"version": 2, "scale": 1.0}))
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("target: de", "target: zh"))
    assert (Run(run).vocabulary.tokenizer.name, Run(run).metadata.scoring_tokenizer) == (
        "ptb",
        "ptb",
    )


def test_one_long_line_does_not_widen_the_batches_of_short_ones():
    lengths = np.array([12] * 150 + [1200] + [14] * 150)
    batches = list(by_length(lengths, 512, 1 << 15, 2))
    assert [(len(rows), width) for rows, width in batches] == [(512, 16), (2, 1200)]
    assert sorted(row for rows, _ in batches for row in rows if row >= 0) == list(range(301))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train elliott/mlm model.hidden=1000000", "the overrides: model.hidden is 1000000.*16384"),
        ("train elliott/mlm train.batch_size=10000000", "the overrides: train.batch_size.*100000"),
        ("train elliott/mlm decode.max_length=1000000000", "the overrides: decode.max_length"),
        ("generate RUN --split val --n-best 10000000 --seed 0", r"\(--n-best\) is 10000000"),
        ("generate RUN --split val --length-penalty 1000", r"\(--length-penalty\) is 1000"),
        ("generate RUN --split val --temperature 1e-50", r"\(--temperature\) is 1e-50"),
        ("generate RUN --split val --max-length 1000000000", r"\(--max-length\) is 1000000000"),
    ],
)
def test_a_value_past_a_limit_is_refused_with_its_origin(
    trained, data, tmp_path, arguments, message
):
    words = [trained("elliott/mlm") if word == "RUN" else word for word in arguments.split()]
    with pytest.raises(MmcapError, match=message):
        invoke(*words, "--data", data, "--out", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_bad_value_in_a_base_config_names_that_file(data, tmp_path):
    write(tmp_path / "base.yaml", "model: {hidden: 0}")
    write(tmp_path / "mine.yaml", "base: base.yaml")
    with pytest.raises(MmcapError, match=r"base\.yaml: model\.hidden is 0"):
        mmcap.train(tmp_path / "mine.yaml", data, tmp_path / "run")


def test_a_photograph_is_recognised_in_any_folder_if_its_number_is_long():
    names = ["2513260012_03d33305cf.jpg", "Images/2513260012_03d33305cf.jpg", "f/2513260012.jpg"]
    assert len(set(hashes_of(names))) == 1
    assert len(set(hashes_of(["train/7.png", "test/7.png"]))) == 2


def test_a_damaged_data_set_can_be_prepared_again(scenes, data, tmp_path):
    own = shutil.copytree(data, tmp_path / "data")
    (own / "image.npy").write_bytes(b"cut")
    mmcap.prepare("multi30k", scenes, own, features=scenes, overwrite=True)
    assert len(Store(own).arrays["image"]) == 641


def test_inspect_says_that_it_cannot_check_an_old_runs_vocabulary():
    frozen = ROOT / "tests/frozen/v1"
    found = mmcap.inspect(frozen / "study/runs/all-mat-seed0", data=frozen / "data")
    assert "vocabulary cannot be checked" in found["warnings"][0]


def test_accumulating_more_than_an_epoch_is_refused(data, tmp_path):
    with pytest.raises(MmcapError, match="only 24 batches"):
        mmcap.train("elliott/mlm", data, tmp_path, BRIEF | {"train.accumulate": 25})
