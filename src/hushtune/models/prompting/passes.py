"""One run of a text tower over all classes, in chunks, and gradients back through it."""

import torch
from torch import Tensor

from hushtune.models.prompting.towers import Endings, TextTower


def _chunks(tower: TextTower, prompt: Tensor, endings: Endings) -> list[slice]:
    size = tower.classes_at_once(len(prompt), endings)
    return [slice(start, start + size) for start in range(0, len(endings), size)]


def text_features(tower: TextTower, prompt: Tensor, endings: Endings) -> Tensor:
    """Classes × width, on the prompt's device."""
    with torch.no_grad():
        return torch.cat([tower(prompt, endings[part]) for part in _chunks(tower, prompt, endings)]).to(prompt)


class Pass:
    """The ``features`` of a prompt. Only one chunk's activations are held at a time; the others are redone.

    With ``by_class``, each class gets a copy of the prompt, and one backward pass gives every class's own gradient.
    """

    def __init__(self, tower: TextTower, prompt: Tensor, endings: Endings, by_class: bool = False) -> None:
        self._tower, self._endings, self._by_class = tower, endings, by_class
        self._prompt = (prompt.expand(len(endings), -1, -1) if by_class else prompt).detach().clone().requires_grad_()
        self._parts = _chunks(tower, prompt, endings)
        with torch.no_grad():
            others = [self._run(part) for part in self._parts[1:]]
        with torch.enable_grad():
            self._held: Tensor | None = self._run(self._parts[0])
        self.features = torch.cat([self._held.detach(), *others])

    def _run(self, part: slice) -> Tensor:
        return self._tower(self._prompt[part] if self._by_class else self._prompt, self._endings[part]).to(self._prompt)

    @torch.enable_grad()
    def pull_back(self, gradients: Tensor) -> Tensor:
        """The prompt's gradient for each of ``gradients``, n × classes × width: one backward pass each."""
        totals = self._prompt.new_zeros((len(gradients), *self._prompt.shape))
        for part in self._parts if len(gradients) else ():
            features, self._held = self._run(part) if self._held is None else self._held, None
            for place, gradient in enumerate(gradients):
                more = place + 1 < len(gradients)
                totals[place] += torch.autograd.grad(features, self._prompt, gradient[part], retain_graph=more)[0]
        return totals
