import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import mmcap
from mmcap.base.files import decode_all, split_lines
from mmcap.cli import options


def _readable(file: Path, encoding: str | None) -> Path | list[str]:
    if str(file) != "-":
        return file
    (text,) = decode_all([("the standard input", sys.stdin.buffer.read())], encoding)
    return split_lines(text, Path("the standard input"))


@options.decoding("output")
def command(
    file: Annotated[Path, Argument(help="Text with a sentence a line, or - for standard input.")],
    model: Annotated[
        list[str] | None,
        Option(
            help="A run or a shipped name. Repeat it for an ensemble. Default: translator-en-de."
        ),
    ] = None,
    lang: options.Lang = None,
    out: Annotated[
        Path | None, Option(help="A .txt file, or a .jsonl or .csv file that can be resumed.")
    ] = None,
    encoding: options.Encoding = None,
    checkpoint: options.Checkpoint = "best",
    overwrite: options.Overwrite = False,
    **decoding: Any,
) -> None:
    """Translate plain text, a line in and a line out."""
    found = mmcap.translate(
        _readable(file, encoding),
        out,
        model=model or "translator-en-de",
        lang=lang,
        encoding=encoding,
        checkpoint=checkpoint,
        overwrite=overwrite,
        **decoding,
    )
    if out is None:
        for line in found:
            print(line)
