"""Writing the report: one page, and if asked, its figures and tables as files."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined

from mmcap.base import hosts
from mmcap.base.arguments import checked
from mmcap.base.console import note
from mmcap.base.errors import MmcapError, unknown
from mmcap.base.files import PathLike, as_paths
from mmcap.base.schema import validate
from mmcap.base.version import __version__
from mmcap.base.writing import check_output, write_text
from mmcap.data.names import language_code
from mmcap.experiments.outputs import OutputFolder
from mmcap.experiments.scoring import Scoring
from mmcap.experiments.tables import Table
from mmcap.metrics.registry import METRICS, MODEL_METRICS
from mmcap.metrics.scoring import choose
from mmcap.reports.figures import STYLE, rendered
from mmcap.reports.findings import Options
from mmcap.reports.photos import data_url, locate_photos, thumbnail
from mmcap.reports.section import SHARES, Section
from mmcap.reports.subjects import FilesAlone, OnDataset, Subject
from mmcap.reports.systems import find_systems

_METRICS = ("bleu1", "bleu4", "rouge_l", "cider", "perplexity")
_MOST_PREVIEWS, _PREVIEW_SIDE, _PREVIEW_QUALITY = 5000, 128, 60


def _previews(sections: Sequence[Section], photos: dict[str, Path]) -> list[tuple[str, str]]:
    """A tiny copy of every photograph, for the view of all images."""
    shown = {str(image) for section in sections for image in section.ids} & photos.keys()
    if len(shown) > _MOST_PREVIEWS:
        note(f"the view of all images has no photographs, as there are over {_MOST_PREVIEWS:,}")
        return []
    urls = {x: thumbnail(photos[x], _PREVIEW_SIDE, _PREVIEW_QUALITY) for x in sorted(shown)}
    return [(image, url) for image, url in urls.items() if url]


def _page(
    sections: Sequence[Section], photos: dict[str, Path], data: str, remarks: Sequence[str]
) -> str:
    pages = Environment(
        loader=PackageLoader("mmcap.reports", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    return pages.get_template("report.html").render(
        sections=sections,
        data=data,
        remarks=remarks,
        version=__version__,
        previews=_previews(sections, photos),
        photo=cache(lambda image: thumbnail(photos[str(image)]) if str(image) in photos else None),
        svg=lambda figure: data_url(rendered(figure, "svg"), "svg+xml"),
    )


def _write_assets(folder: OutputFolder, sections: Sequence[Section]) -> None:
    for number, section in enumerate(sections, 1):
        prefix = section.lang if section.lang.isalnum() else f"language{number}"
        for name, figure in section.figures.items():
            for kind in ("svg", "pdf"):
                folder.write(f"{prefix}-{name}.{kind}", rendered(figure, kind))
        examples = Table("Examples", section.captions_table(section.random))
        for name, table in (section.tables | {"examples": examples}).items():
            if table.rows:
                folder.write_csv(f"{prefix}-{name}.csv", table.plain)
                folder.write(f"{prefix}-{name}.tex", table.latex(with_title=False))
        everything = section.captions_table(range(len(section.ids)))
        folder.write_csv(f"{prefix}-captions.csv", everything)


@checked
def report(
    runs: PathLike | Sequence[PathLike] | Mapping[str, PathLike | Sequence[PathLike]],
    out: PathLike,
    *,
    split: str = "val",
    data: PathLike | None = None,
    references: PathLike | Sequence[PathLike] | None = None,
    encoding: str | None = None,
    images: PathLike | None = None,
    lang: str | None = None,
    baseline: str | None = None,
    metrics: Iterable[str] | None = None,
    tokenizer: str | None = None,
    intervals: bool = False,
    sentence_metric: str = "cider",
    beam: int | None = None,
    seed: int = 0,
    assets: PathLike | None = None,
    checkpoint: str | int = "best",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write one self-contained HTML page that compares systems on the same images.

    Args:
        runs: Runs, shipped models' names, studies or files of captions. Seeds of one system are
            given as in `compare`: by a dict, or by strings such as "ours=work/seed0".
        out: The HTML file to write.
        split: The split to decode. If only files of captions are given, their ids choose it.
        data: A data set other than that of the first run.
        references: For a report on files alone, their references, as in `score`.
        encoding: The encoding of the files that are not Unicode, such as "cp1250".
        images: The folder with the photographs.
        lang: The one language to report on. By default, each run's own gets a section.
        baseline: The system that the others are compared with. The default is the first.
        metrics: Names, as a list or with commas.
        tokenizer: The tokeniser to score with. The default is the one that the runs share.
        intervals: Whether to add 95% bootstrap intervals to the scores.
        sentence_metric: The metric that ranks single captions.
        beam: The beam width. The default is each run's.
        seed: The seed that picks the images to show.
        assets: A folder for the figures, as SVG and PDF, and the tables, as CSV and LaTeX.
        checkpoint: "best", "last" or an epoch.
        overwrite: Whether to replace an existing `out` and `assets`.

    Returns:
        Each language's tables, as rows of text. "corrected" has the p-values that allow for seeds
        and for the number of tests, and "significance" has those over images alone.

    >>> list(report("run", "report.html")["de"])
    ['scores', 'corrected', 'significance', 'controls']
    """
    before = check_output(Path(out), overwrite)
    folder = OutputFolder.checked(Path(assets), overwrite, "--assets") if assets else None
    if sentence_metric not in METRICS:
        raise unknown("--sentence-metric", sentence_metric, METRICS)
    names = [*choose(metrics or _METRICS, MODEL_METRICS), sentence_metric, "cider"]
    settings = {
        "split": split,
        "metrics": [name for name in dict.fromkeys(names) if name not in SHARES],
        "controls": ["image", "source"],
        "tokenizer": tokenizer and tokenizer.lower(),
        "intervals": bool(intervals),
    }
    options = Options(
        validate(Scoring, settings, "report"), sentence_metric, beam, seed, checkpoint
    )
    systems, remarks = find_systems(runs, baseline, encoding)
    lang = language_code(lang) if lang else None

    subject: Subject
    trained = [run for system in systems.values() for run in system.runs]
    if references and (trained or data):
        raise MmcapError(
            "--references is for a report on files of captions alone. With a run or --data, the "
            "references are those of the data set. Leave out --references."
        )
    if trained:
        subject = OnDataset(systems, trained[0].dataset(data), lang, options)
    elif given := references or data:
        subject = FilesAlone(systems, as_paths(given), lang, encoding, options)
    else:
        raise MmcapError("files of captions need references. Pass --references or --data.")
    photos = {}
    if images:
        found = locate_photos(Path(images), subject.ids)
        photos = {str(subject.ids[row]): path for row, path in found.items()}

    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        sections = subject.sections()
        hosts.on_lead(write_text, Path(out), _page(sections, photos, subject.name, remarks), before)
        if folder:
            hosts.on_lead(_write_assets, folder, sections)
    return {
        section.lang: {name: table.plain for name, table in section.tables.items()}
        for section in sections
    }
