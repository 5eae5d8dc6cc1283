from json import dumps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Argument, Option

import mmcap
from mmcap.base.errors import MmcapError, some
from mmcap.base.files import read_utf8
from mmcap.cli import options


def command(
    results: Annotated[
        list[str],
        Argument(
            metavar="[NAME=]FILE...",
            help="Files of captions. Those with the same NAME are seeds of one system.",
        ),
    ],
    references: Annotated[
        list[Path],
        Option(help="A data set, anything that prepare reads, or line-aligned text (repeatable)."),
    ],
    baseline: Annotated[
        list[str] | None, Option(help="A system to test against (repeatable). Default: the first.")
    ] = None,
    lang: Annotated[str | None, Option(help="The captions' language.")] = None,
    split: Annotated[
        str | None, Option(help="The references' split, if the results leave it open.")
    ] = None,
    format: Annotated[
        str | None,
        Option(help="The references' format, as for prepare, or lines. Default: detected."),
    ] = None,
    encoding: Annotated[
        str | None, Option(help="The encoding of files that are not Unicode, such as cp1250.")
    ] = None,
    task: Annotated[int | None, Option(min=1, max=2, help="Multi30K's task.")] = None,
    all_clauses: Annotated[
        bool, Option("--all-clauses", help="Keep IAPR-TC12's whole description.")
    ] = False,
    metrics: options.Metrics = None,
    tokenizer: options.Tokenizer = None,
    intervals: options.Intervals = False,
    lowercase: options.Lowercase = False,
    idf: options.Idf = None,
    paraphrases: options.Paraphrases = None,
    out: Annotated[
        Path | None, Option(help="A folder for the tables, as Markdown, LaTeX and CSV.")
    ] = None,
    overwrite: options.Overwrite = False,
    json: Annotated[bool, Option("--json", help="Print the rows of results.csv as JSON.")] = False,
) -> None:
    """Compare any systems' captions in a table, with tests of significance."""
    with TemporaryDirectory() as temporary:
        folder = out or Path(temporary)
        rows = mmcap.compare(
            results,
            references,
            baseline=baseline or None,
            lang=lang,
            split=split,
            format=format,
            encoding=encoding,
            task=task,
            all_clauses=all_clauses,
            metrics=metrics,
            tokenizer=tokenizer,
            intervals=intervals,
            lowercase=lowercase,
            idf=idf,
            paraphrases=paraphrases,
            out=folder,
            overwrite=overwrite,
        )
        print(dumps(rows) if json else read_utf8(folder / "results.md").rstrip())
    failed = dict.fromkeys(row["metric"] for row in rows if row["mean"] is None)
    if failed and metrics is not None:
        raise MmcapError(f"{some(failed)} failed. The warnings above give the cause.")
