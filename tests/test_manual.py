"""The examples of this manual and the released one run, and the reference pages are complete."""

import re
import subprocess
import sys

import pytest
from helpers import ROOT
from manual import BLOCK, make_home, run_examples

from mmcap.config.decoding import flag, option_fields
from mmcap.config.keys import flatten
from mmcap.config.loading import load_config, shipped_names

FIRST = ["README.md", "docs/results.md", "docs/decoding.md"]  # which make what the others use
OTHERS = {*ROOT.glob("docs/*.md"), *ROOT.glob("checkpoints/**/*.md")}
PAGES = list(dict.fromkeys([*FIRST, *sorted(str(path.relative_to(ROOT)) for path in OTHERS)]))
_MANUAL = (ROOT / "tests/frozen/releases/0.1.0-manual.txt").read_text(encoding="utf-8")
RELEASED = dict(re.findall(r"^=== (\S+)\n(.*?)(?=^=== |\Z)", _MANUAL, re.MULTILINE | re.DOTALL))


@pytest.fixture(scope="module")
def home(real, tmp_path_factory):
    return make_home(real, tmp_path_factory.mktemp("manual"))


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run_and_the_links_lead_somewhere(page, home, monkeypatch):
    text = (ROOT / page).read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
    monkeypatch.chdir(home)
    run_examples(page, text, home)


@pytest.mark.parametrize("page", RELEASED)
def test_the_examples_of_the_released_manual_run(page, home, monkeypatch):
    """Those that the manual still has have just run, and have made the others' inputs."""
    now = (ROOT / page).read_text() if (ROOT / page).exists() else ""
    now += "".join(x for one in PAGES for _, x in BLOCK.findall((ROOT / one).read_text()))
    monkeypatch.chdir(home)
    for language, block in BLOCK.findall(RELEASED[page]):
        examples = block.splitlines(keepends=True) if language == "sh" else [block]
        for example in (one for one in examples if one not in now):
            if (out := re.search(r"--out (work/\S+)", example)) and (home / out[1]).exists():
                example = example.replace("--out work/", "--out work/released/")
            run_examples(page, f"```{language}\n{example}```", home)


def test_the_api_page_is_up_to_date():
    """Another process writes it, since this one wraps functions in checks of their shapes."""
    page = subprocess.check_output([sys.executable, ROOT / "scripts/api-page"], text=True)
    assert (ROOT / "docs/api.md").read_text() == page, "run scripts/api-page > docs/api.md"


def test_the_manual_names_every_config_key_and_decoding_option():
    keys = {
        key
        for name in shipped_names()
        if "studies" not in name
        for key in flatten(load_config(name))
    }
    configs, decoding = ((ROOT / "docs" / x).read_text() for x in ("config.md", "decoding.md"))
    assert [key for key in sorted(keys) if f"`{key}`" not in configs] == []
    assert [one.name for one in option_fields() if f"`{flag(one.name)}" not in decoding] == []
