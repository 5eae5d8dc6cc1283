import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from typer import Argument, Option

import mmcap
from mmcap.cli import options


def _readable(file: Path, scratch: str) -> Path:
    """Standard input is kept in a file, to be decoded as any other."""
    if str(file) != "-":
        return file
    with (kept := Path(scratch, "stdin")).open("wb") as copy:
        shutil.copyfileobj(sys.stdin.buffer, copy)
    return kept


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
    out: Annotated[Path | None, Option(help="Write here, and not to standard output.")] = None,
    checkpoint: options.Checkpoint = "best",
    overwrite: options.Overwrite = False,
    **decoding: Any,
) -> None:
    """Translate plain text, a line in and a line out."""
    with TemporaryDirectory() as scratch:
        lines = mmcap.translate(
            _readable(file, scratch),
            out,
            model=model or "translator-en-de",
            lang=lang,
            checkpoint=checkpoint,
            overwrite=overwrite,
            **decoding,
        )
    if out is None:
        for line in lines:
            print(line)
