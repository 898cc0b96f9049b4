"""Terminal output. Results go to stdout and progress to stderr, so results can be piped."""

from rich.console import Console
from rich.progress import Progress


def results() -> Console:
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = 120
    return console


def progress() -> Progress:
    """Return a progress bar that is drawn only on `refresh`, so that no thread disturbs timing."""
    console = Console(stderr=True)
    return Progress(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
