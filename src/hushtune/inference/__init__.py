"""Prediction from a run or a bare release."""

from hushtune.inference.predictor import Predictor, load

__all__ = ["Predictor", "load"]
