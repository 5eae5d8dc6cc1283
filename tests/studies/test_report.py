"""The report, as a browser shows it."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
from formats import write
from helpers import ROOT, TINY, invoke
from PIL import Image
from playwright.sync_api import sync_playwright

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Store
from mmcap.io.writing import as_csv
from mmcap.runs.checkpoints import Checkpoints
from mmcap.studies.outputs import TextTable
from mmcap.studies.report import section
from mmcap.studies.report.section import change_by_bin, curves

MARKUP = "=1+1 </script><img src=x onerror=alert(1)> & $\\input{x}% {{ 7 * 7 }}"
NAME = "<b>mat & $x^$"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def root(trained, data, scenes, tmp_path_factory):
    """A report on two runs and a file, with markup in every kind of name and text."""
    root, split = tmp_path_factory.mktemp("report"), Store(data).split("val")
    (root / "photos").mkdir()
    names = {image: f'@"><i>{image}' for image in split.ids}
    rows = [["image", "caption"]]
    for image, (text,) in zip(split.ids, split.captions("de"), strict=True):
        rows += [[names[image], text], [names[image], MARKUP]]
        Image.new("RGB", (300, 200), "teal").save(root / "photos" / names[image])
    with (root / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    objects = dict(np.load(scenes / "objects.npz"))
    objects["image_id"] = np.array([names.get(image, image) for image in objects["image_id"]])
    np.savez(root / "objects.npz", **objects)
    np.save(root / "features.npy", split.arrays["image"][split.rows])
    write(root / "images.txt", "\n".join(names.values()))
    arrays = {"features": root / "features.npy", "objects": root / "objects.npz"}
    mmcap.prepare("table", root / "captions.csv", root / "data", lang="de", split="val", **arrays)
    runs = trained("elliott/mlm"), shutil.copytree(trained("mat/mat_adam"), root / NAME)
    # Another system's file: the reference for every other image, and markup for the rest.
    captions = [own[0] if n % 2 else MARKUP for n, own in enumerate(split.captions("de"))]
    theirs = write(tmp_path_factory.mktemp("file") / "theirs.txt", "\n".join(captions))
    runs += (shutil.copy(theirs, root),)
    places = ["--data", root / "data", "--images", root / "photos", "--assets", root / "assets"]
    invoke("report", *runs, "--out", root / "report.html", *places)
    return root


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


def opened(browser, path):
    """The page, which must raise no error and ask for no other file."""
    page, faults, url = browser.new_page(), [], path.as_uri()
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(str(fault)))
    page.on("request", lambda x: x.url.startswith(("data:", url)) or faults.append(x.url))
    page.goto(url)
    yield page
    assert faults == []


@pytest.fixture(scope="module")
def page(browser, root):
    yield from opened(browser, root / "report.html")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A report on two files for 45 images, and each image's CIDEr in them."""
    folder, random = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    sentences = {f"{n}.jpg": f"{'Bär' if n % 9 else 'Fuchs'} a{n} b{n} c d{n} e" for n in range(45)}
    references, scores = write(folder / "references.json", sentences), {}
    for name in ("old", "new"):
        results = [
            {"image_id": image, "caption": " ".join(text.split()[: random.integers(1, 7)])}
            for image, text in sentences.items()
        ]
        path = write(folder / f"{name}.json", results[::-1])
        mmcap.score(path, references, per_image=folder / "each.json", overwrite=True)
        each = json.loads((folder / "each.json").read_text())
        scores[name] = {row["image_id"]: row["cider"] for row in each}
    given = [folder / "old.json", f"{NAME}={folder / 'new.json'}", "--references", references]
    invoke("report", *given, "--out", folder / "report.html")
    return folder, scores


@pytest.fixture(params=[1280, 360])
def files_page(request, browser, files):
    for page in opened(browser, files[0] / "report.html"):
        page.set_viewport_size({"width": request.param, "height": 700})
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") == request.param


def listed(page):
    """The ids in the view of all images, from all its pages."""
    ids = page.locator(".row .id").all_inner_texts()
    while page.locator(".next").is_enabled():
        page.click(".next")
        ids += page.locator(".row .id").all_inner_texts()
    return ids


def test_all_images_can_be_sorted_and_searched(files_page, files):
    page, old, new = files_page, files[1]["old"], files[1]["new"]
    gain = {image: new[image] - old[image] for image in old}
    assert listed(page) == [f"{n}.jpg" for n in range(45)]
    for key, order, values in (
        ("CIDEr of old", "highest", old),
        (f"gain of {NAME}", "lowest", gain),
    ):
        page.select_option(".key", label=key)
        page.select_option(".direction", label=f"{order} first")
        expected = sorted(values.values(), reverse=order == "highest")
        assert [values[image] for image in listed(page)] == pytest.approx(expected, abs=0.02)
    foxes = {f"{n}.jpg" for n in range(0, 45, 9)}
    for query, expected in (
        ("FUCHS", foxes),
        ("bar", old.keys() - foxes),
        ("d27 fuchs", {"27.jpg"}),
        ("44.jpg", {"44.jpg"}),
        ("(.*", set()),
    ):
        page.fill("input[type=search]", query)
        assert set(listed(page)) == expected
    assert page.inner_text("output") == "No image matches"
    assert "seeds are not accounted for" in page.inner_text(".notes")


def test_a_word_lights_up_the_box_that_it_attended_to(page, root):
    results = mmcap.generate(root / NAME, "val", data=root / "data", attention=True)
    for card in page.locator(".attention").all():
        (result,) = (x for x in results if x["image_id"] == card.locator(".id").inner_text())
        words, boxes = card.locator("button").all(), card.locator(".box").all()
        assert [word.inner_text() for word in words] == result["caption"].split()
        for place, act in ((0, "hover"), (2, "focus")):
            getattr(words[place], act)()
            lit = [
                float(x.evaluate("x => getComputedStyle(x).getPropertyValue('--weight')"))
                for x in boxes
            ]
            weights = np.array(result["attention"][place])
            assert lit == pytest.approx(weights / weights.max(), abs=0.01)
        photo, box = card.locator("img").bounding_box(), boxes[0].bounding_box()
        x1, y1, x2, _ = result["objects"][0]["box"]
        assert (box["x"] - photo["x"], box["y"] - photo["y"], box["width"]) == pytest.approx(
            (x1 * photo["width"], y1 * photo["height"], (x2 - x1) * photo["width"]), abs=1
        )
    assert page.locator(".attention").count() == 4


def test_markup_stays_text_and_every_picture_loads(page):
    text = page.inner_text("body")
    assert MARKUP in text
    assert NAME in text
    assert '@"><i>scene' in text
    assert page.locator("i, td b, h3 b, img[src=x]").count() == 0
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


def test_all_images_are_shown_with_their_photographs(page):
    rows = page.locator(".row")
    assert rows.count() == rows.locator("img").count() == 20
    assert MARKUP in rows.first.locator(".written").all_inner_texts()


def test_a_narrow_screen_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_assets_hold_the_scores_of_evaluate_and_keep_text_as_text(root):
    def rows(name):
        return list(csv.DictReader((root / "assets" / name).read_text().splitlines()))

    scores = mmcap.evaluate(root / NAME, "val", data=root / "data")
    control = mmcap.evaluate(root / NAME, "val", data=root / "data", shuffle="image")
    assert [row["system"] for row in rows("de-scores.csv")] == ["mlm", NAME, "theirs"]
    assert rows("de-scores.csv")[1]["bleu4"] == f"{scores['bleu4']:.1f}"
    assert rows("de-controls.csv")[1]["cider (shuffled image)"] == f"{control['cider']:.1f}"
    theirs = mmcap.score(root / "theirs.txt", root / "data")
    assert rows("de-scores.csv")[2]["cider"] == f"{theirs['cider']:.1f}"
    assert rows("de-scores.csv")[2]["perplexity"] == ""
    assert rows("de-captions.csv")[0]["image"].startswith("'@")
    assert r"mat \& \$x\^{}\$" in (root / "assets/de-examples.tex").read_text()
    assert (root / "assets/de-sentence_scores.pdf").read_bytes().startswith(b"%PDF")
    assert "<svg" in (root / "assets/de-states_2.svg").read_text()


def test_tables_keep_formulas_and_commands_as_text():
    table = [{"=a": "-1+2", "b": -1.5}, {"=a": "[x] \\input{y}\n\n_", "c": 'ü,"'}]
    assert list(csv.reader(as_csv(table).splitlines(True))) == [
        ["'=a", "b", "c"],
        ["'-1+2", "-1.5", ""],
        ["[x] \\input{y}\n\n_", "", 'ü,"'],
    ]
    expected = r"{[}x{]} \textbackslash{}input\{y\} \_ & - & ü,\textquotedbl{} \\"
    assert expected in TextTable("", table).latex().splitlines()


def test_the_change_is_averaged_within_the_baselines_bins():
    _, counts, change = change_by_bin(np.array([0, 0.5, 5.5, 10]), np.array([4, 2.5, 5.5, 7]))
    assert counts.tolist() == [2, 0, 0, 0, 0, 1, 0, 0, 0, 1]
    assert change[counts > 0].tolist() == [3, 0, -3]


@pytest.fixture(scope="module")
def study(data, tmp_path_factory):
    folder, systems = tmp_path_factory.mktemp("study"), "{blind: elliott/lm, seeing: elliott/mlm}"
    file = write(folder / "s.yaml", f"{{systems: {systems}, seeds: [0, 1], baselines: [seeing]}}")
    return folder / "out", mmcap.ablate(file, data, folder / "out", TINY | {"data.target": "de"})


def test_an_unfinished_run_is_not_averaged_in_as_a_seed(study, data, tmp_path, monkeypatch, capsys):
    runs = tmp_path / "study/runs"
    finished = shutil.copytree(study[0] / "runs/all-seeing-seed0", runs / "all-seeing-seed0")
    save = Checkpoints.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoints, "save", save_and_stop)
        mmcap.train(finished / "config.yaml", data, runs / "all-seeing-seed1", {"seed": 1})
    capsys.readouterr()
    tables = mmcap.report(tmp_path / "study", tmp_path / "report.html")["de"]
    expected = mmcap.evaluate(finished, "val")["perplexity"]
    assert tables["scores"][0]["perplexity"] == f"{expected:.1f}"
    for text in (capsys.readouterr().err, (tmp_path / "report.html").read_text()):
        assert "all-seeing-seed1 is left out" in text


def test_a_study_is_reported_with_its_seeds_and_its_baseline_first(study, data, tmp_path):
    out, rows = study
    tables = mmcap.report(out, tmp_path / "report.html", split="test")["de"]
    (blind,) = (row for row in rows if (row["system"], row["metric"]) == ("blind", "cider"))
    assert tables["scores"][1]["cider"] == f"{blind['mean']:.1f} ± {blind['sd']:.1f}"
    assert tables["significance"][0]["cider"] == f"{blind['p_seeing']:.4f}"
    assert float(tables["corrected"][0]["cider"]) >= round(blind["seed_p_seeing"], 4)
    training = {own[0][:-1].lower() for own in Store(data).split("train").captions("de")}
    captions = [mmcap.generate(out / f"runs/all-seeing-seed{n}", "test") for n in (0, 1)]
    copied = 100 * np.mean([x["caption"] in training for own in captions for x in own])
    assert tables["controls"][0]["copied"].startswith(f"{copied:.1f} ±")


def test_models_are_reported_like_their_runs_and_need_no_history(trained, tmp_path):
    run = trained("elliott/mlm")
    model = mmcap.load(run)
    own = model.with_params(jax.tree.map(lambda x: x / 2, model.params))
    own.save(tmp_path / "saved")
    invoke("report", tmp_path / "saved", "--out", tmp_path / "saved.html")
    assert "Learning curves" not in (tmp_path / "saved.html").read_text()
    systems = {"run": run, "model": model, "own": own, "both": mmcap.load([model, own])}
    scores = mmcap.report(systems, tmp_path / "r.html")["de"]["scores"]
    expected = [f"{mmcap.evaluate(one, 'val')['perplexity']:.1f}" for one in systems.values()]
    assert [row["perplexity"] for row in scores] == expected
    assert len(set(expected)) == 3
    assert "Learning curves" in (tmp_path / "r.html").read_text()
    with pytest.raises(MmcapError, match="two systems are named"):
        mmcap.report([model, own], tmp_path / "other.html")
    with pytest.raises(MmcapError, match="would change the input"):
        mmcap.report(tmp_path / "saved", tmp_path / "saved/config.yaml", overwrite=True)


def test_a_run_whose_starting_weights_stayed_best_has_no_dot():
    histories = [[{"loss": 1.0, "best": best} for best in own] for own in ([0, 0], [1, 1, 0])]
    lines = curves({"tuned": histories}, "loss", "loss").axes[0].lines
    assert [line.get_markevery() for line in lines] == [[], [1]]


def test_runs_with_different_tokenizers_are_compared_only_on_a_chosen_one(trained, data, tmp_path):
    run, other = trained("elliott/mlm"), tmp_path / "raw"
    keys = {"data.target": "de", "data.tokenizer": "none", "train.max_epochs": 1}
    mmcap.train("elliott/mlm", data, other, TINY | keys)
    with pytest.raises(MmcapError, match=r"different tokens.*--tokenizer"):
        mmcap.report([run, other], tmp_path / "r.html")
    (row,) = mmcap.report(other, tmp_path / "r.html")["de"]["scores"]
    own, ptb = (mmcap.evaluate(other, "val", tokenizer=name)["cider"] for name in ("none", "ptb"))
    assert row["cider"] == f"{own:.1f}" != f"{ptb:.1f}"


def test_a_file_that_appears_while_the_report_is_made_stays(files, tmp_path, monkeypatch):
    out, draw = tmp_path / "r.html", section.histogram
    monkeypatch.setattr(section, "histogram", lambda *given: write(out, "mine") and draw(*given))
    with pytest.raises(MmcapError, match=r"r-2\.html"):
        mmcap.report(files[0] / "old.json", out, references=files[0] / "references.json")
    assert out.read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "mlmm"}, "Did you mean mlm"),
        ({"references": ROOT / "README.md"}, "Leave out --references"),
        ({"runs": ROOT / "README.md"}, "need references"),
        ({"runs": "missing.json"}, "cannot read missing.json"),
        ({"tokenizer": "words"}, "tokenizer is 'words'"),
        ({"lang": "fr"}, "unknown --lang"),
        ({"sentence_metric": "perplexity"}, "unknown --sentence-metric"),
        ({"images": ROOT / "configs"}, "no photographs"),
        ({"assets": ROOT / "configs"}, "--overwrite"),
        ({"runs": ROOT / "docs/results/flickr8k_mat_adam"}, "only scores"),
    ],
)
def test_a_report_that_cannot_be_made_says_why(trained, tmp_path, options, message):
    with pytest.raises(MmcapError, match=message):
        mmcap.report(**{"runs": trained("elliott/mlm"), "out": tmp_path / "r.html"} | options)
    assert not (tmp_path / "r.html").exists()
