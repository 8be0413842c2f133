"""Where data lies and which images it holds, by which the ledger recognises it under any name."""

import hashlib
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from hushtune.data.folders import IMAGE_SUFFIX
from hushtune.data.layouts import dataset_name
from hushtune.data.loading import Data, survey_data
from hushtune.data.sources import Files
from hushtune.data.trees import Disk, locate, walk
from hushtune.options.data import DataOptions
from hushtune.privacy.identity import DataIdentity


def data_identity(data: Data, options: DataOptions) -> DataIdentity:
    """Of the training images."""
    return DataIdentity.of(data.name or "", _folders(data, options), data.train.stored_digests)


def _folders(data: Data, options: DataOptions) -> Iterator[str]:
    """The folders where the image files really are, with links followed."""
    items, resolve = getattr(data.train.source, "items", None), cache(os.path.realpath)
    files = getattr(items, "files", items)  # A manifest wraps its files.
    if isinstance(files, Files) and isinstance(files.tree, Disk):
        for path in (files.paths[row] for row in data.train.rows if row not in (files.embedded or ())):
            yield resolve(os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path))
    elif options.image_folder is not None:
        yield resolve(options.image_folder.expanduser())


def path_identity(path: str) -> DataIdentity:
    """Of data whose options aren't known: of all image files under the path, or else of what a run would read."""
    options, name = DataOptions.build(), dataset_name(path)
    tree, top = locate(Path(path), options)
    digests = []
    for file in () if tree.is_file(top) else walk(tree, top):
        if IMAGE_SUFFIX.search(file) and tree.is_file(file):
            with tree.open(file) as stream:
                digests.append(hashlib.file_digest(stream, "sha256").digest())  # type: ignore[call-overload]
    return DataIdentity.of(name, (), digests) if digests else data_identity(survey_data(path, options), options)
