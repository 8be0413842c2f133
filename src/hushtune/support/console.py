"""Messages and progress, all on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

_SECONDS_BETWEEN_LINES = 15.0
_quiet = ContextVar("quiet", default=False)


@contextmanager
def quiet() -> Iterator[None]:
    """Hide notes and progress, but not warnings, for work that runs many times inside other work."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def note(message: str) -> None:
    if not _quiet.get():
        print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield ``advance(amount=1, status="")``: a bar on a terminal, and an occasional line in a log."""
    if _quiet.get():
        yield lambda amount=1, status="": None
    elif sys.stderr.isatty():
        with _bar(title, total, done) as advance:
            yield advance
    else:
        yield _lines(title, total, done)


@contextmanager
def _bar(title: str, total: int, done: int) -> Iterator[Callable[..., None]]:
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("left {task.fields[status]}", markup=False),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, completed=done, status="")

        def advance(amount: int = 1, status: str = "") -> None:
            bar.advance(task, amount)
            if status:
                bar.update(task, status=status)

        yield advance


def _lines(title: str, total: int, already: int) -> Callable[..., None]:
    started = printed = time.monotonic()
    done, latest = already, ""

    def advance(amount: int = 1, status: str = "") -> None:
        nonlocal done, printed, latest
        done, latest, now = done + amount, status or latest, time.monotonic()
        if now - printed >= _SECONDS_BETWEEN_LINES and already < done < total:
            printed = now
            left = timedelta(seconds=round((now - started) * (total - done) / (done - already)))
            print(f"{title}: {done}/{total}, {left} left {latest}".rstrip(), file=sys.stderr, flush=True)

    return advance
