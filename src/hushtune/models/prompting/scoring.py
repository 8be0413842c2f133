"""From image and text features to cosine scores, which the model's scale turns into logits."""

import torch
from torch import Tensor

MASS, SOFTNESS = 0.8, 0.1  # FedOTP's γ and λ.
_MOST_ITERATIONS, _TOLERANCE = 100, 1e-3
_VALUES_AT_ONCE = 8_000_000


def patch_similarities(patches: Tensor, texts: Tensor) -> Tensor:
    """Images × classes × prompts × patches, from images × patches × width and prompts × classes × width."""
    return torch.einsum("pcd,imd->icpm", texts, patches).contiguous()


def transport_plan(similarities: Tensor) -> Tensor:
    """Unbalanced transport: each prompt gets an equal part of ``MASS``, and no patch gives more than 1/patches.

    Each image stops when it has converged itself, so its plan doesn't depend on the others in its batch.
    """
    kernel = ((similarities - 1) / SOFTNESS).exp_()
    images, classes, prompts, patches = kernel.shape
    u, v = kernel.new_ones((images, classes, 1, patches)), kernel.new_ones((images, classes, prompts, 1))
    active, part = torch.arange(images, device=kernel.device), kernel
    for _ in range(_MOST_ITERATIONS):
        before = v[active]
        u[active] = given = (part * before).sum(2, keepdim=True).mul_(patches).reciprocal_().clamp_(max=1)
        v[active] = after = MASS / prompts / (part * given).sum(3, keepdim=True)
        moving = (after / before - 1).abs().amax((1, 2, 3)) > _TOLERANCE
        if not moving.any():
            break
        if not moving.all():
            active, part = active[moving], part[moving]
    return kernel.mul_(u).mul_(v)


def images_at_once(images: Tensor, texts: Tensor) -> int:
    """How many images' patch features, similarities and gradients fit in a modest block of memory."""
    patches = images.shape[1] if images.dim() == 3 else 1
    rows, width = texts.shape[0] * texts.shape[1], texts.shape[2]
    return max(1, _VALUES_AT_ONCE // (patches * (width + rows) + rows * width))


def scores(images: Tensor, texts: Tensor) -> Tensor:
    """Images × classes. ``texts`` is prompts × classes × width; images with patches are matched by transport."""
    if images.dim() == 2:
        return images @ texts[0].T
    parts = [texts.new_zeros((0, texts.shape[1]))]
    for patches in images.split(images_at_once(images, texts)):
        similarities = patch_similarities(patches.to(texts), texts)
        parts.append((transport_plan(similarities) * similarities).sum((2, 3)))
    return torch.cat(parts)
