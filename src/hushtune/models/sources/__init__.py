"""Where models come from. Each kind has a ``ModelSource``, which loads it, saves it and restores it."""

from hushtune.models.sources.source import ModelSource, load_backbone, source_named

__all__ = ["ModelSource", "load_backbone", "source_named"]
