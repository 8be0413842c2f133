"""Per-unit gradient clipping for unmodified torch modules. docs/clipping.md explains the design."""

from hushtune.clipping.clipper import Clipper

__all__ = ["Clipper"]
