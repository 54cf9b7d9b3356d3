"""Progress bars, on standard error."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn


def progress_bars(shown: bool = True) -> Progress:
    label = TextColumn("{task.description:<11}", markup=False)
    columns = label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    return Progress(
        *columns, console=Console(stderr=True), disable=not shown, redirect_stdout=False
    )
