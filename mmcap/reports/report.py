"""Writing the report: one page, and if asked, its figures and tables as files."""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined

from mmcap.base import hosts
from mmcap.base.arguments import checked
from mmcap.base.errors import MmcapError, unknown
from mmcap.base.files import PathLike, as_paths, check_output, is_vacant, staged, write_text
from mmcap.base.tables import as_csv, as_latex
from mmcap.base.version import __version__
from mmcap.data.names import language_code
from mmcap.experiments.study import Scoring
from mmcap.metrics.registry import METRICS, MODEL_METRICS
from mmcap.metrics.scoring import choose
from mmcap.reports.figures import STYLE, rendered
from mmcap.reports.photos import data_url, locate_photos, thumbnail
from mmcap.reports.section import SHARES, Options, Section
from mmcap.reports.systems import Systems, find_systems

_METRICS = ("bleu1", "bleu4", "rouge_l", "cider", "perplexity")


def _page(sections: Sequence[Section], photos: dict[str, Path], data: str) -> str:
    pages = Environment(
        loader=PackageLoader("mmcap.reports", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return pages.get_template("report.html").render(
        sections=sections,
        data=data,
        version=__version__,
        photo=cache(lambda image: thumbnail(photos[str(image)]) if str(image) in photos else None),
        svg=lambda figure: data_url(rendered(figure, "svg"), "svg+xml"),
    )


def _write_assets(folder: Path, sections: Sequence[Section]) -> None:
    for number, section in enumerate(sections, 1):
        prefix = section.lang if section.lang.isalnum() else f"language{number}"
        for name, figure in section.figures.items():
            for kind in ("svg", "pdf"):
                with staged(folder / f"{prefix}-{name}.{kind}") as new:
                    new.write_bytes(rendered(figure, kind))
        tables = section.tables | {"examples": section.captions_table(section.random)}
        for name, table in tables.items():
            if table:
                write_text(folder / f"{prefix}-{name}.csv", as_csv(table))
                write_text(folder / f"{prefix}-{name}.tex", as_latex(table))
        everything = section.captions_table(range(len(section.split)))
        write_text(folder / f"{prefix}-captions.csv", as_csv(everything))


def _by_language(systems: Systems, lang: str | None) -> dict[str, Systems]:
    groups: dict[str, Systems] = {}
    for name, runs in systems.items():
        if lang is None or lang in runs[0].config.targets:
            groups.setdefault(lang or runs[0].config.language, {})[name] = runs
    if not groups:
        raise unknown(
            "--lang", str(lang), {x for own in systems.values() for x in own[0].config.targets}
        )
    return groups


@checked
def report(
    runs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    split: str = "val",
    data: PathLike | None = None,
    images: PathLike | None = None,
    lang: str | None = None,
    baseline: str | None = None,
    metrics: Iterable[str] | None = None,
    sentence_metric: str = "cider",
    beam: int | None = None,
    seed: int = 0,
    assets: PathLike | None = None,
    checkpoint: str | int = "best",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write one self-contained HTML page that compares runs on the same images.

    Args:
        runs: Runs, shipped models' names or studies.
        out: The HTML file to write.
        split: The split to decode.
        data: A data set other than that of the first run.
        images: The folder with the photographs.
        lang: The one language to report on. By default, each run's own gets a section.
        baseline: The system that the others are compared with. The default is the first.
        metrics: Names, as a list or with commas.
        sentence_metric: The metric that ranks single captions.
        beam: The beam width. The default is each run's.
        seed: The seed that picks the images to show.
        assets: A folder for the figures, as SVG and PDF, and the tables, as CSV and LaTeX.
        checkpoint: "best", "last" or an epoch.
        overwrite: Whether `out` and `assets` may exist.

    Returns:
        Each language's tables.

    >>> list(report("run", "report.html")["de"])
    ['scores', 'significance', 'controls']
    """
    check_output(Path(out), overwrite)
    if assets and not (is_vacant(Path(assets)) or (overwrite and Path(assets).is_dir())):
        raise MmcapError(f"{assets} exists. Choose another --assets, or pass --overwrite.")
    if sentence_metric not in METRICS:
        raise unknown("--sentence-metric", sentence_metric, METRICS)
    names = [*choose(metrics or _METRICS, MODEL_METRICS), sentence_metric, "cider"]
    names = [name for name in dict.fromkeys(names) if name not in SHARES]
    scoring = Scoring(split=split, metrics=names, controls=["image", "source"])
    systems = find_systems(as_paths(runs), baseline)
    dataset = next(iter(systems.values()))[0].dataset(data)
    ids = dataset.split(split).ids
    photos = {str(ids[n]): x for n, x in locate_photos(Path(images), ids).items()} if images else {}
    groups = _by_language(systems, lang and language_code(lang))
    options = Options(scoring, sentence_metric, beam, seed, checkpoint)
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        sections = [Section(code, own, dataset, options) for code, own in groups.items()]
        hosts.on_lead(write_text, Path(out), _page(sections, photos, dataset.path.name))
        if assets:
            hosts.on_lead(_write_assets, Path(assets), sections)
    return {section.lang: section.tables for section in sections}
