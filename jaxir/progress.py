"""Progress bars, on standard error and only where that is a terminal."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_ESTIMATE_SECONDS = 600  # over which the time left is estimated, since batched items end in bursts


def track(
    items: Iterable[T], description: str, total: int | None = None, status: Callable[[], str] = str
) -> Iterable[T]:
    """The items, with a bar and the time left. `status` gives a text to show beside those."""
    return _shown(items, description, total, status) if sys.stderr.isatty() else items


def _shown(items: Iterable[T], description: str, total: int | None, status: Callable[[], str]) -> Iterator[T]:
    from rich import console, progress, table, text  # slow to import, and seldom needed

    class Status(progress.ProgressColumn):
        def render(self, _: progress.Task) -> text.Text:
            return text.Text(status())

    with progress.Progress(
        *progress.Progress.get_default_columns(),
        Status(table.Column(no_wrap=True)),  # so that the bar is what shrinks
        console=console.Console(stderr=True),
        transient=True,
        speed_estimate_period=_ESTIMATE_SECONDS,
    ) as bar:
        yield from bar.track(items, total, description=description)
