"""Rows as CSV or LaTeX, in which a user's text stays text."""

import csv
import re
from collections.abc import Mapping, Sequence
from io import StringIO
from typing import Any

from tabulate import LATEX_ESCAPE_RULES

Rows = Sequence[Mapping[str, Any]]

_LATEX = str.maketrans(
    LATEX_ESCAPE_RULES
    # A bracket or a star would belong to the line break before it, and babel reads the quote.
    | {"[": "{[}", "]": "{]}", "*": "{*}", '"': r"\textquotedbl{}", "|": r"\textbar{}"}
)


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


def as_latex(rows: Rows) -> str:
    """A tabular for the booktabs package."""
    columns = _columns(rows)
    head, *body = (
        " & ".join(" ".join(str(cell).split()).translate(_LATEX) for cell in line) + r" \\"
        for line in [columns, *([row.get(key, "-") for key in columns] for row in rows)]
    )
    lines = [rf"\begin{{tabular}}{{{'l' * len(columns)}}}", r"\toprule", head, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
