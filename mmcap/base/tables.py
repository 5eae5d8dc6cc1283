"""Rows as CSV, Markdown or LaTeX, in which a user's text stays text."""

import csv
import re
from collections.abc import Mapping, Sequence
from io import StringIO
from typing import Any, NamedTuple

from tabulate import LATEX_ESCAPE_RULES, tabulate

Rows = Sequence[Mapping[str, Any]]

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


def _columns(rows: Rows) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _no_formula(value: Any) -> Any:
    """A spreadsheet takes a leading apostrophe to mean text."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[-+=@]|[\t\r]", value) else value


def as_csv(rows: Rows) -> str:
    text, columns = StringIO(), _columns(rows)
    lines: list[list[Any]] = [columns, *([row.get(key) for key in columns] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(_no_formula, line) for line in lines)
    return text.getvalue()


def _cells(rows: Rows) -> list[list[Entry]]:
    """The headings, and then each row."""
    columns = _columns(rows)
    lines: list[list[Any]] = [columns, *([row.get(key, "-") for key in columns] for row in rows)]
    return [[x if isinstance(x, Entry) else Entry(str(x)) for x in line] for line in lines]


def latex_text(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX)


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(text.split()))


def _latex_cell(entry: Entry) -> str:
    text = latex_text(entry.text)
    if entry.bold:
        text = rf"\textbf{{{text}}}"
    if entry.marks:  # they take no width, so that the digits of a column stay in line
        text += rf"\rlap{{\textsuperscript{{{latex_text(entry.marks)}}}}}"
    return text


def as_latex(rows: Rows) -> str:
    """A tabular for the booktabs package. Columns that hold an `Entry` are aligned right."""
    head, *body = (" & ".join(map(_latex_cell, line)) + r" \\" for line in _cells(rows))
    alignment = "".join(
        "r" if any(isinstance(row.get(key), Entry) for row in rows) else "l"
        for key in _columns(rows)
    )
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", head, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _markdown_cell(entry: Entry) -> str:
    text = markdown_text(entry.text)
    if entry.bold:
        text = f"**{text}**"
    return f"{text} {entry.marks}".rstrip()


def as_markdown(rows: Rows) -> str:
    head, *body = (list(map(_markdown_cell, line)) for line in _cells(rows))
    return tabulate(body, head, "github", disable_numparse=True) + "\n"
