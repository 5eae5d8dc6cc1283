"""Tables of scores for a reader, as Markdown and LaTeX, and the folder that they are written to."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

from tabulate import LATEX_ESCAPE_RULES, tabulate

from mmcap.io.errors import MmcapError
from mmcap.io.files import PathLike
from mmcap.io.writing import NOTHING, as_csv, is_vacant, snapshot, staged
from mmcap.metrics.registry import MODEL_METRICS
from mmcap.studies.summary import Result, Row

TABLE_FILES = ("results.md", "results.tex", "results.csv")
_NEVER_READ = (".html", ".md", ".tex")  # no command reads these from a folder
_LEVEL = 0.05
_MARKS = "†‡§¶"
_PLAIN_TITLES = (*MODEL_METRICS, "copied", "system", "against", "settings")
_TITLES = {
    **{f"bleu{order}": f"BLEU-{order}" for order in range(1, 5)},
    "meteor": "METEOR",
    "rouge_l": "ROUGE-L",
    "cider": "CIDEr",
    "spice": "SPICE",
    "chrf": "chrF",
    "sacrebleu": "sacreBLEU",
    "moses_bleu": "BLEU (Moses)",
    "mid_phrase": "Mid-phrase",
    **{key: key.replace("_", " ").capitalize() for key in _PLAIN_TITLES},
}
_LATEX = str.maketrans(
    LATEX_ESCAPE_RULES
    # A bracket or a star would belong to the line break before it, and babel reads the quote.
    | {"[": "{[}", "]": "{]}", "*": "{*}", '"': r"\textquotedbl{}", "|": r"\textbar{}"}
    | {"†": r"\dag{}", "‡": r"\ddag{}", "§": r"\S{}", "¶": r"\P{}"}
)
# An underscore within a word, and a bracket without a link after it, are text already.
_MARKDOWN = re.compile(r"[\\|*<`&$~]|(?<=\])\(|(?<![^\W_])_|_(?![^\W_])")


class Entry(NamedTuple):
    """A cell that may be set in bold, and followed by marks that a note explains."""

    text: str
    bold: bool = False
    marks: str = ""


def title_of(column: str) -> str:
    """A metric's name as papers write it, alone or at the start of a control's title."""
    name, space, rest = column.partition(" ")
    return _TITLES.get(name, name) + space + rest


def _latex_text(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX)


def _markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(text.split()))


def _latex_cell(entry: Entry) -> str:
    text = _latex_text(entry.text)
    if entry.bold:
        text = rf"\textbf{{{text}}}"
    if entry.marks:  # they take no width, so that the digits of a column stay in line
        text += rf"\rlap{{\textsuperscript{{{_latex_text(entry.marks)}}}}}"
    return text


def _markdown_cell(entry: Entry) -> str:
    text = _markdown_text(entry.text)
    if entry.bold:
        text = f"**{text}**"
    return f"{text} {entry.marks}".rstrip()


@dataclass(frozen=True)
class TextTable:
    """The keys of its rows are the metrics' keys. Each cell is text or an `Entry`."""

    title: str
    rows: Sequence[Row]
    notes: Sequence[str] = ()

    @property
    def plain(self) -> list[Row]:
        """The rows as text, without bold or marks."""
        return [
            {key: cell.text if isinstance(cell, Entry) else cell for key, cell in row.items()}
            for row in self.rows
        ]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row))

    def cells(self, missing: str = "-") -> list[list[Entry]]:
        """The headings, and then each row."""
        lines = [[row.get(key, missing) for key in self.columns] for row in self.rows]
        lines.insert(0, list(map(title_of, self.columns)))
        return [[x if isinstance(x, Entry) else Entry(str(x)) for x in line] for line in lines]

    def markdown(self) -> str:
        head, *body = (list(map(_markdown_cell, line)) for line in self.cells())
        table = tabulate(body, head, "github", disable_numparse=True)
        notes = "\n".join(map(_markdown_text, self.notes))
        return f"## {_markdown_text(self.title)}\n\n{table}\n\n{notes}".rstrip() + "\n"

    def latex(self, with_title: bool = True) -> str:
        """A tabular for booktabs and its notes, which fit in a `table` environment or outside."""
        head, *body = (" & ".join(map(_latex_cell, line)) + r" \\" for line in self.cells())
        alignment = "".join(
            "r" if any(isinstance(row.get(key), Entry) for row in self.rows) else "l"
            for key in self.columns
        )
        lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", head, r"\midrule", *body]
        lines += [r"\bottomrule", r"\end{tabular}"]
        if notes := [f"{self.title}.", *self.notes] if with_title else self.notes:
            text = "\n".join(map(_latex_text, notes))
            lines += [r"\par\smallskip{\footnotesize", text + r"\par}\medskip"]
        return "\n".join(lines) + "\n"


def score_text(row: Row) -> str:
    if row["mean"] is None:
        return "failed"
    text = f"{row['mean']:.1f}"
    if row["sd"] is not None:
        text += f" ± {row['sd']:.1f}"
    if row.get("low") is not None:
        text += f" [{row['low']:.1f}, {row['high']:.1f}]"
    return text


def _marks(baselines: Sequence[str]) -> dict[str, str]:
    return {
        name: _MARKS[place] if place < len(_MARKS) else f"({place + 1})"
        for place, name in enumerate(baselines)
    }


def _test_notes(rows: Sequence[Row], baselines: Sequence[str]) -> list[str]:
    """Explain the marks, and say which tests could not measure how a system varies by seed."""
    tested = [
        (row["system"], name, row["metric"])
        for row, name in product(rows, baselines)
        if row[f"seed_p_{name}"] is not None
    ]
    if not tested:
        return []
    legend = "; ".join(f"{mark} differs from {name}" for name, mark in _marks(baselines).items())
    level = f"at the {_LEVEL:.0%} level"
    if (count := len({(frozenset(pair), metric) for *pair, metric in tested})) > 1:
        level += f", after Holm's correction for this table's {count} tests"
    notes, seeds = [f"{legend} ({level})."], {row["system"]: row["seeds"] for row in rows}
    single = [[name for name in pair if seeds[name] == 1] for *pair, _ in tested]
    if all(len(names) == 2 for names in single):
        notes.append(
            "Each system has one run, so seeds are not accounted for: the test is over images "
            "alone, and training again might reverse a difference."
        )
        return notes
    notes.append("The test allows for both the training seeds and the images.")
    if unknown := dict.fromkeys(name for names in single if len(names) == 2 for name in names):
        notes.append(
            f"Seeds are not accounted for between systems with one run each ({', '.join(unknown)})."
        )
    if any(len(names) == 1 for names in single):
        notes.append("A single run is assumed to vary as much as the seeds it is compared with.")
    return notes


def scores_table(
    rows: Sequence[Row], baselines: Sequence[str], title: str, remarks: Sequence[str] = ()
) -> TextTable:
    """A row for each system, with the best in bold and a mark for each baseline it differs from."""
    lines: dict[str, Row] = {}
    published = {row["metric"] for row in rows if row.get("published") is not None}
    for row in rows:
        p_values = {mark: row[f"holm_p_{name}"] for name, mark in _marks(baselines).items()}
        marks = "".join(mark for mark, p in p_values.items() if p is not None and p <= _LEVEL)
        line = lines.setdefault(row["system"], {"system": row["system"]})
        line[row["metric"]] = Entry(score_text(row), row["best"], marks)
        if row["metric"] in published:
            figure = "-" if row["published"] is None else str(row["published"])
            line[f"{row['metric']} (paper)"] = Entry(figure)
    notes = list(remarks)
    if any(row["best"] for row in rows):
        notes.append("The best score is in bold.")
    if any(row.get("low") is not None for row in rows):
        notes.append("Brackets hold 95% bootstrap intervals over images.")
    return TextTable(title, list(lines.values()), notes + _test_notes(rows, baselines))


def _p_lines(rows: Sequence[Row], baselines: Sequence[str], kind: str) -> list[Row]:
    lines: dict[tuple[str, str], Row] = {}
    for name, row in product(baselines, rows):
        if (p := row[f"{kind}_{name}"]) is not None:
            system = row["system"]
            line = lines.setdefault((name, system), {"system": system, "against": name})
            line[row["metric"]] = Entry(f"{p:.4f}")
    return list(lines.values())


def score_tables(
    rows: Sequence[Row],
    baselines: Sequence[str],
    subject: str,
    prefix: str = "",
    remarks: Sequence[str] = (),
) -> dict[str, TextTable]:
    """One group's scores, the p-values behind their marks, and those over images alone."""
    return {
        "scores": scores_table(rows, baselines, prefix + subject, remarks),
        "corrected": TextTable(
            f"{prefix}p-values behind the marks, after Holm's correction",
            _p_lines(rows, baselines, "holm_p"),
        ),
        "significance": TextTable(
            f"{prefix}p-values by approximate randomisation",
            _p_lines(rows, baselines, "p"),
            ["These are over images alone, and ignore seeds. Report the corrected ones above."],
        ),
    }


def table_files(
    tables: Iterable[TextTable], rows: Sequence[Row], results: Iterable[Result]
) -> dict[str, str]:
    """The text of each of the `TABLE_FILES`."""
    signatures = sorted({" ".join(result.scores["signature"].split()) for result in results})
    filled = [table for table in tables if table.rows]
    markdown = [table.markdown() for table in filled] + [f"`{x}`\n" for x in signatures]
    latex = [table.latex() for table in filled] + ["".join(f"% {x}\n" for x in signatures)]
    marked = [row | {"mean": "failed"} if row["mean"] is None else row for row in rows]
    texts = "\n".join(markdown), "\n".join(latex), as_csv(marked)
    return dict(zip(TABLE_FILES, texts, strict=True))


def refuse_inputs(outputs: Iterable[Path], inputs: Iterable[PathLike | None]) -> None:
    """Not even --overwrite replaces a file that the command reads, alone or as part of a folder."""
    present = [Path(path) for path in inputs if path and Path(path).exists()]
    for output, given in product(filter(Path.exists, outputs), present):
        is_part = output.suffix not in _NEVER_READ and given.resolve() in output.resolve().parents
        if is_part or output.samefile(given):
            raise MmcapError(f"writing {output} would change the input {given}. Write elsewhere.")


class OutputFolder:
    """Make it when the command begins. Only the files that are there by then may be replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        entries = path.iterdir() if path.is_dir() else []
        self._before = {entry.name: snapshot(entry) for entry in entries if entry.is_file()}

    @classmethod
    def checked(cls, path: Path, overwrite: bool, option: str) -> "OutputFolder":
        """Refuse a folder that has files, unless they may be overwritten."""
        if not (is_vacant(path) or (overwrite and path.is_dir())):
            raise MmcapError(f"{path} exists. Choose another {option}, or pass --overwrite.")
        return cls(path)

    def write(self, files: Mapping[str, str | bytes]) -> None:
        for name, content in files.items():
            with staged(self.path / name, replacing=self._before.get(name, NOTHING)) as new:
                new.write_bytes(content.encode() if isinstance(content, str) else content)
