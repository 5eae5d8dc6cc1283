"""The report, as a browser shows it."""

import csv
import shutil

import numpy as np
import pytest
from formats import write
from helpers import ROOT, TINY, invoke
from PIL import Image
from playwright.sync_api import sync_playwright

import mmcap
from mmcap import MmcapError
from mmcap.base.tables import as_csv, as_latex
from mmcap.data.store import Dataset
from mmcap.reports.figures import change_by_bin

MARKUP = "=1+1 </script><img src=x onerror=alert(1)> & $\\input{x}% {{ 7 * 7 }}"
NAME = "<b>mat & $x^$"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def root(trained, data, scenes, tmp_path_factory):
    """A report on two runs, with markup in a run's name, the images' names and the references."""
    root, split = tmp_path_factory.mktemp("report"), Dataset(data).split("val")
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
    places = ["--data", root / "data", "--images", root / "photos", "--assets", root / "assets"]
    invoke("report", *runs, "--out", root / "report.html", *places)
    return root


@pytest.fixture(scope="module")
def page(root):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        faults, url = [], (root / "report.html").as_uri()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda fault: faults.append(str(fault)))
        page.on("request", lambda x: x.url.startswith(("data:", url)) or faults.append(x.url))
        page.goto(url)
        yield page
        assert faults == []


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


def test_a_narrow_screen_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_assets_hold_the_scores_of_evaluate_and_keep_text_as_text(root):
    def rows(name):
        return list(csv.DictReader((root / "assets" / name).read_text().splitlines()))

    scores = mmcap.evaluate(root / NAME, "val", data=root / "data")
    control = mmcap.evaluate(root / NAME, "val", data=root / "data", shuffle="image")
    assert [row["system"] for row in rows("de-scores.csv")] == ["mlm", NAME]
    assert rows("de-scores.csv")[1]["bleu4"] == f"{scores['bleu4']:.1f}"
    assert rows("de-controls.csv")[1]["cider (shuffled image)"] == f"{control['cider']:.1f}"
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
    assert expected in as_latex(table).splitlines()


def test_the_change_is_averaged_within_the_baselines_bins():
    _, counts, change = change_by_bin(np.array([0, 0.5, 5.5, 10]), np.array([4, 2.5, 5.5, 7]))
    assert counts.tolist() == [2, 0, 0, 0, 0, 1, 0, 0, 0, 1]
    assert change[counts > 0].tolist() == [3, 0, -3]


def test_a_study_is_reported_with_its_seeds_and_its_baseline_first(data, tmp_path):
    systems = "{blind: elliott/lm, seeing: elliott/mlm}"
    study = write(
        tmp_path / "s.yaml", f"{{systems: {systems}, seeds: [0, 1], baselines: [seeing]}}"
    )
    rows = mmcap.ablate(study, data, tmp_path / "study", TINY | {"data.target": "de"})
    tables = mmcap.report(tmp_path / "study", tmp_path / "report.html", split="test")["de"]
    (blind,) = (row for row in rows if (row["system"], row["metric"]) == ("blind", "cider"))
    assert tables["scores"][1]["cider"] == f"{blind['mean']:.1f} ± {blind['sd']:.1f}"
    assert tables["significance"][0]["cider"] == f"{blind['p_seeing']:.4f}"
    training = {own[0][:-1].lower() for own in Dataset(data).split("train").captions("de")}
    captions = [mmcap.generate(tmp_path / f"study/runs/all-seeing-seed{n}", "test") for n in (0, 1)]
    copied = 100 * np.mean([x["caption"] in training for own in captions for x in own])
    assert tables["controls"][0]["copied"].startswith(f"{copied:.1f} ±")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "mlmm"}, "Did you mean mlm"),
        ({"lang": "fr"}, "unknown --lang"),
        ({"sentence_metric": "perplexity"}, "unknown --sentence-metric"),
        ({"images": ROOT / "configs"}, "no photographs"),
        ({"assets": ROOT / "configs"}, "--overwrite"),
        ({"runs": ROOT / "docs/results/flickr8k_mat"}, "only scores"),
    ],
)
def test_a_report_that_cannot_be_made_says_why(trained, tmp_path, options, message):
    with pytest.raises(MmcapError, match=message):
        mmcap.report(**{"runs": trained("elliott/mlm"), "out": tmp_path / "r.html"} | options)
    assert not (tmp_path / "r.html").exists()
