"""Backbones, their preprocessing, and the cache of their frozen features."""

from hushtune.models.preprocess import Preprocess

__all__ = ["Preprocess"]
