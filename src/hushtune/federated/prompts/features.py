"""Image features for a prompt run: computed once, and with patches kept on disk."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hushtune.data.imageset import ImageSet
from hushtune.models.prompting.model import PromptModel


class ImageFeatures:
    """A set's features are remembered for as long as its holder keeps the set, since every site tests on all."""

    def __init__(self, model: PromptModel, patches: bool, micro_batch: int | None = None) -> None:
        self._encoder, self._patches = model.encoder(patches, micro_batch), patches
        self._known: WeakKeyDictionary[ImageSet, Tensor] = WeakKeyDictionary()

    def __call__(self, images: ImageSet) -> Tensor:
        if images not in self._known:
            self._known[images] = self._extract(images)
        return self._known[images]

    def require_room(self, images: int, distinct: int | None) -> None:
        if self._patches:
            self._encoder.require_room(images, distinct=distinct)

    def _extract(self, images: ImageSet) -> Tensor:
        if not len(images):
            return torch.zeros(0, *self._encoder.synthetic_features.shape[1:])
        return self._encoder.extract_to_disk(images) if self._patches else self._encoder.extract(images)
