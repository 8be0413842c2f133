"""Read labelled images as people keep them, and check every one before any budget is spent."""

from hushtune.data.columns import find_column
from hushtune.data.decoding import read_image
from hushtune.data.folders import find_images
from hushtune.data.imageset import ImageSet, Source
from hushtune.data.layouts import dataset_name
from hushtune.data.listing import Skipped
from hushtune.data.loading import Data, load_data, load_labelled, survey_data
from hushtune.data.pixels import to_rgb

__all__ = [
    "Data",
    "ImageSet",
    "Skipped",
    "Source",
    "dataset_name",
    "find_column",
    "find_images",
    "load_data",
    "load_labelled",
    "read_image",
    "survey_data",
    "to_rgb",
]
