"""Writing the report: one page, and if asked, its figures and tables as files."""

from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined

from mmcap.data.captions import ImageId, language_code
from mmcap.distributed import hosts
from mmcap.inference.extract import record_named
from mmcap.inference.inputs import open_data
from mmcap.inference.model import Models
from mmcap.ingest.matching import rows_by_image
from mmcap.ingest.records import ColumnName, ReadOptions
from mmcap.ingest.results import read_results
from mmcap.io.console import note, warn
from mmcap.io.errors import MmcapError, some, unknown
from mmcap.io.files import PathLike, as_paths
from mmcap.io.validation import checked, validate
from mmcap.io.writing import as_csv, check_output, write_text
from mmcap.metrics.registry import METRICS, MODEL_METRICS
from mmcap.metrics.scoring import choose
from mmcap.studies.compare import name_systems
from mmcap.studies.outputs import OutputFolder, TextTable, refuse_inputs
from mmcap.studies.report.section import SHARES, STYLE, Section, rendered
from mmcap.studies.report.systems import (
    ReportOptions,
    SystemFinder,
    subject_of_files,
    subjects_on_data,
)
from mmcap.studies.summary import Scoring
from mmcap.version import __version__
from mmcap.vision.photos import load, photos_in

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
        loader=PackageLoader("mmcap.studies.report", "page"),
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


def _assets(sections: Sequence[Section]) -> dict[str, str | bytes]:
    files: dict[str, str | bytes] = {}
    for number, section in enumerate(sections, 1):
        prefix = section.lang if section.lang.isalnum() else f"language{number}"
        for name, figure in section.figures.items():
            for kind in ("svg", "pdf"):
                files[f"{prefix}-{name}.{kind}"] = rendered(figure, kind)
        examples = TextTable("Examples", section.captions_table(section.random))
        for name, table in (section.tables | {"examples": examples}).items():
            if table.rows:
                files[f"{prefix}-{name}.csv"] = as_csv(table.plain)
                files[f"{prefix}-{name}.tex"] = table.latex(with_title=False)
        files[f"{prefix}-captions.csv"] = as_csv(section.captions_table(range(len(section.ids))))
    return files


@checked
def report(
    runs: Models | Mapping[str, Models],
    out: PathLike,
    *,
    split: str = "val",
    data: PathLike | None = None,
    references: PathLike | Sequence[PathLike] | None = None,
    encoding: str | None = None,
    results_column: ColumnName = None,
    results_image_column: ColumnName = None,
    image_column: ColumnName = None,
    caption_column: ColumnName = None,
    language_column: ColumnName = None,
    split_column: ColumnName = None,
    as_is: bool = False,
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
        runs: Runs, `Model`s, shipped names, studies or files of captions. Seeds of one system are
            given as in `compare`: by a dict, or by strings such as "ours=work/seed0".
        out: The HTML file to write.
        split: The split to decode. If only files of captions are given, their ids choose it.
        data: A data set other than that of the first run.
        references: For a report on files alone, their references, as in `score`.
        encoding: The encoding of the files that are not Unicode, such as "cp1250".
        results_column: The files' column of captions. This and the next six are as in `score`.
        results_image_column: The files' column of images.
        image_column: The references' column of images.
        caption_column: The references' column of captions.
        language_column: The references' column of languages.
        split_column: The references' column of splits.
        as_is: Whether to score lines as they are, even if they have fields, ids or markers.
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
        overwrite: Whether to replace an existing `out` and `assets`. An input never is.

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
    scoring = validate(Scoring, settings, "report")
    reading = ReadOptions(
        language_code(lang) if lang else None,
        encoding=encoding,
        image_column=image_column,
        caption_column=caption_column,
        language_column=language_column,
        split_column=split_column,
        as_is=as_is,
    )
    read = partial(
        read_results,
        encoding=encoding,
        column=results_column,
        image_column=results_image_column,
        as_is=as_is,
    )
    named, finder = name_systems(runs), SystemFinder(read, checkpoint)
    systems = finder.find(named, baseline)

    models = [model for system in systems.values() for model in system.models]
    if references and (models or data):
        raise MmcapError(
            "--references is for a report on files of captions alone. With a run or --data, the "
            "references are those of the data set. Leave out --references."
        )
    if models:
        store = open_data(models[0], data)
        sources, subjects = [store.path], subjects_on_data(systems, store, reading.lang, scoring)
    elif given := references or data:
        sources = as_paths(given)
        subjects = [subject_of_files(systems, sources, reading, scoring)]
    else:
        raise MmcapError("files of captions need references. Pass --references or --data.")
    paths = [seed for seeds in named.values() for seed in seeds if isinstance(seed, Path)]
    refuse_inputs([Path(out)], [*paths, *sources, images, *(model.name for model in models)])
    photos = {}
    if images:
        ids: list[Any] = list(
            dict.fromkeys(image for one in subjects for image in one.references.ids)
        )
        photos = {str(ids[row]): path for row, path in locate_photos(Path(images), ids).items()}

    options = ReportOptions(scoring, sentence_metric, beam, seed)
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        sections = [Section(subject, options) for subject in subjects]
        page = _page(sections, photos, some(x.resolve().name for x in sources), finder.remarks)
        if folder:
            files, inputs = _assets(sections), [*filter(Path.is_file, paths), *sources]
            refuse_inputs([folder.path / name for name in files], inputs)
            hosts.on_lead(folder.write, files)
    hosts.on_lead(write_text, Path(out), page, before)
    return {
        section.lang: {name: table.plain for name, table in section.tables.items()}
        for section in sections
    }


_SIDE, _QUALITY = 360, 80


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{b64encode(content).decode()}"


def locate_photos(folder: Path, ids: list[ImageId]) -> dict[int, Path]:
    """The photograph of each image that has one. Ids only pick among the folder's own files."""
    paths = photos_in(folder)
    records = [record_named(path.relative_to(folder).as_posix()) for path in paths]
    rows = rows_by_image(list(map(str, ids)), records)
    found = {row: path for path, own in zip(paths, rows, strict=True) for row in own}
    if not found:
        raise MmcapError(f"{folder} has no photograph of {some(ids, 3)}. Check --images.")
    if len(found) < len(ids):
        warn(f"{folder} has photographs of {len(found):,} of the {len(ids):,} images")
    return found


def thumbnail(path: Path, side: int = _SIDE, quality: int = _QUALITY) -> str | None:
    try:
        picture = load(path, side)
    except MmcapError as error:
        warn(str(error))
        return None
    picture.thumbnail((side, side))
    picture.save(content := BytesIO(), "JPEG", quality=quality, optimize=True)
    return data_url(content.getvalue(), "jpeg")
