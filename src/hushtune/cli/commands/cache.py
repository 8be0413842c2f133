"""``hushtune cache list`` and ``hushtune cache purge``."""

import typer

from hushtune.cli.output import print_table
from hushtune.support import console


def list_cache() -> None:
    """List the cached features."""
    from hushtune.models.cache import list_entries
    from hushtune.support.files import cache_folder

    entries = list_entries()
    console.note(f"Cache: {cache_folder()}" + (" (as sensitive as the images)" if entries else " (empty)"))
    if entries:
        print_table(("features", "images", "MB"), ((e.description, e.images, f"{e.size / 1e6:.1f}") for e in entries))


def purge() -> None:
    """Delete all cached features. Ledgers and runs are not touched."""
    from hushtune.models import cache

    entries = cache.purge()
    images, size = sum(entry.images for entry in entries), sum(entry.size for entry in entries)
    print(f"Deleted the features of {images:,} images, {size / 1e6:.1f} MB")


def _by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_cache()


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="List or purge the cache of frozen features.")
    group.callback(invoke_without_command=True)(_by_default)
    group.command("list")(list_cache)
    group.command()(purge)
    app.add_typer(group, name="cache", rich_help_panel="Data")
