"""Tables of scores and p-values for a reader, as Markdown and LaTeX."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mmcap.base.tables import Entry, as_latex, as_markdown, latex_text, markdown_text
from mmcap.experiments.outputs import OutputFolder
from mmcap.experiments.summary import Result, Results, Row

_LEVEL = 0.05
_MARKS = "†‡§¶"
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
    "perplexity": "Perplexity",
    "distinct": "Distinct",
    "copied": "Copied",
    "cut_off": "Cut off",
    "unknown_words": "Unknown words",
    "system": "System",
    "against": "Against",
    "settings": "Settings",
}


def title_of(column: str) -> str:
    """A metric's name as papers write it, alone or at the start of a control's title."""
    name, space, rest = column.partition(" ")
    return _TITLES.get(name, name) + space + rest


@dataclass(frozen=True)
class Table:
    """The keys of its rows are the metrics' keys. Each cell is text or an `Entry`."""

    title: str
    rows: Sequence[Row]
    notes: Sequence[str] = field(default_factory=list)

    @property
    def plain(self) -> list[Row]:
        """The rows as text, without bold or marks."""
        return [
            {key: cell.text if isinstance(cell, Entry) else cell for key, cell in row.items()}
            for row in self.rows
        ]

    @property
    def titled(self) -> list[Row]:
        return [{title_of(key): cell for key, cell in row.items()} for row in self.rows]

    def markdown(self) -> str:
        parts = [f"## {markdown_text(self.title)}\n", as_markdown(self.titled)]
        if self.notes:
            parts.append("".join(markdown_text(note) + "\n" for note in self.notes))
        return "\n".join(parts)

    def latex(self, with_title: bool = True) -> str:
        """A tabular and a paragraph of notes, which fit in a `table` environment or outside one."""
        notes = [f"{self.title}.", *self.notes] if with_title else self.notes
        if not notes:
            return as_latex(self.titled)
        text = "\n".join(map(latex_text, notes))
        return f"{as_latex(self.titled)}\\par\\smallskip{{\\footnotesize\n{text}\\par}}\\medskip\n"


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


def _seed_notes(rows: Sequence[Row], baselines: Sequence[str]) -> list[str]:
    """Say which tests could not measure how a system varies from seed to seed."""
    seeds = {row["system"]: row["seeds"] for row in rows}
    pairs = [
        (row["system"], name)
        for row in rows
        for name in baselines
        if row[f"seed_p_{name}"] is not None
    ]
    single = [[name for name in pair if seeds[name] == 1] for pair in pairs]
    if all(len(names) == 2 for names in single):
        return [
            "Each system has one run, so seeds are not accounted for: the test is over images "
            "alone, and training again might reverse a difference."
        ]
    notes = ["The test allows for both the training seeds and the images."]
    if unknown := dict.fromkeys(name for names in single if len(names) == 2 for name in names):
        notes.append(
            f"Seeds are not accounted for between systems with one run each ({', '.join(unknown)})."
        )
    if any(len(names) == 1 for names in single):
        notes.append("A single run is assumed to vary as much as the seeds it is compared with.")
    return notes


def _test_notes(rows: Sequence[Row], baselines: Sequence[str]) -> list[str]:
    tests = {
        (frozenset((row["system"], name)), row["metric"])
        for row in rows
        for name in baselines
        if row[f"seed_p_{name}"] is not None
    }
    if not tests:
        return []
    legend = "; ".join(f"{mark} differs from {name}" for name, mark in _marks(baselines).items())
    level = f"at the {_LEVEL:.0%} level"
    if len(tests) > 1:
        level += f", after Holm's correction for this table's {len(tests)} tests"
    return [f"{legend} ({level}).", *_seed_notes(rows, baselines)]


def scores_table(rows: Sequence[Row], baselines: Sequence[str], title: str) -> Table:
    """A row for each system, with the best in bold and a mark for each baseline it differs from."""
    lines: dict[str, Row] = {}
    for row in rows:
        p_values = {mark: row[f"holm_p_{name}"] for name, mark in _marks(baselines).items()}
        marks = "".join(mark for mark, p in p_values.items() if p is not None and p <= _LEVEL)
        line = lines.setdefault(row["system"], {"system": row["system"]})
        line[row["metric"]] = Entry(score_text(row), row["best"], marks)
    notes = []
    if any(row["best"] for row in rows):
        notes.append("The best score is in bold.")
    if any(row.get("low") is not None for row in rows):
        notes.append("Brackets hold 95% bootstrap intervals over images.")
    return Table(title, list(lines.values()), notes + _test_notes(rows, baselines))


def _p_lines(rows: Sequence[Row], baselines: Sequence[str], kind: str) -> list[Row]:
    lines: dict[tuple[str, str], Row] = {}
    for name in baselines:
        for row in rows:
            if (p := row[f"{kind}_{name}"]) is not None:
                system = row["system"]
                line = lines.setdefault((name, system), {"system": system, "against": name})
                line[row["metric"]] = Entry(f"{p:.4f}")
    return list(lines.values())


def score_tables(
    rows: Sequence[Row], baselines: Sequence[str], subject: str, group: str | None = None
) -> dict[str, Table]:
    """One group's scores, the p-values behind their marks, and those over images alone."""
    prefix = f"{group}: " if group else ""
    return {
        "scores": scores_table(rows, baselines, prefix + subject),
        "corrected": Table(
            f"{prefix}p-values behind the marks, after Holm's correction",
            _p_lines(rows, baselines, "holm_p"),
        ),
        "significance": Table(
            f"{prefix}p-values by approximate randomisation",
            _p_lines(rows, baselines, "p"),
            ["These are over images alone. They ignore seeds and are not corrected."],
        ),
    }


def signature_of(result: Result) -> str:
    return " ".join(result.scores["signature"].split())


def write_tables(
    folder: OutputFolder, tables: Sequence[Table], rows: Sequence[Row], results: Results
) -> None:
    """Write `results.md`, `results.tex` and `results.csv`."""
    signatures = sorted({signature_of(run) for runs in results.values() for run in runs})
    filled = [table for table in tables if table.rows]
    markdown = [table.markdown() for table in filled] + [f"`{x}`\n" for x in signatures]
    latex = [table.latex() for table in filled] + ["".join(f"% {x}\n" for x in signatures)]
    folder.write("results.md", "\n".join(markdown))
    folder.write("results.tex", "\n".join(latex))
    marked = [row | {"mean": "failed"} if row["mean"] is None else row for row in rows]
    folder.write_csv("results.csv", marked)
