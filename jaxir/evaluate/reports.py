"""What reports share: Markdown tables, and plots."""

import re
from typing import Any

from jaxir.extras import from_extra


def markdown_table(head: list[str], rows: list[list[str]], aligned: bool = False) -> str:
    """Cells are plain text. With `aligned`, they are padded to be read in a terminal."""
    cells = [
        [re.sub(r"([\\|<>\[\]*`&])", r"\\\1", " ".join(cell.split())) for cell in row]
        for row in (head, *rows)
    ]
    widths = [max(map(len, column)) if aligned else 1 for column in zip(*cells, strict=True)]
    first, *others = ("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)
    return "\n".join([first, "|" + "".join("-" * (width + 2) + "|" for width in widths), *others])


def plotter() -> Any:
    """Matplotlib's `Figure`. Ask for it before a long run, since it may be missing."""
    return from_extra("matplotlib.figure", "plot").Figure
