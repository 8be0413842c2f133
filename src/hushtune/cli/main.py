"""The ``hushtune`` command."""

import os
import pkgutil
import sys
from importlib import import_module
from typing import Annotated

import typer

from hushtune import __version__
from hushtune.cli import commands
from hushtune.errors import HushtuneError


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"hushtune {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Adapt a vision model to sensitive images, with a privacy statement that anyone can recompute.

    Start with: hushtune demo
    """


def build_app() -> typer.Typer:
    # Plain tracebacks only: the pretty ones can print local variables, which hold private data.
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    for module in pkgutil.iter_modules(commands.__path__):
        import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def main(arguments: list[str] | None = None) -> None:
    try:
        build_app()(arguments, prog_name="hushtune")
    except HushtuneError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
