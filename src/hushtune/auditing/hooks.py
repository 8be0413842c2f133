"""The curator through which an audit sees and steers each use of the mechanism.

Sampling, clipping and noise all stay the real code's. The hooks only stand between them.
"""

from collections.abc import Mapping

import torch

from hushtune.privacy.mechanism import Contributor, Curator, Sample
from hushtune.privacy.plan import Mechanism
from hushtune.privacy.randomness import Randomness
from hushtune.privacy.sums import ClippedSum

# A mechanism's name, and a channel's.
ChannelKey = tuple[str, str | None]


class Hooks:
    """Watches all parties of one training. As it stands it changes nothing."""

    def drawn(self, party: str, mechanism: Mechanism, units: torch.Tensor) -> torch.Tensor:
        """The units that training is to use, given those that the sampler drew."""
        return units

    def summed(self, party: str, channel_key: ChannelKey, clipped: ClippedSum) -> None:
        """Training has made a sum that is to get noise, or to be entrusted to a server. An audit may overwrite it."""

    def released(self, party: str, channel_key: ChannelKey, noisy_sum: torch.Tensor) -> None:
        """Follows ``summed``, unless the sum is entrusted."""

    def entrusted(self, party: str, channel_key: ChannelKey) -> None:
        """Follows ``summed``, unless the sum is released."""

    def aggregated(self, roster: Mapping[str, Contributor], noisy_sum: torch.Tensor) -> None:
        """A trusted server has added its noise to the weighted sum of what was entrusted to it."""

    def sent(self, party: str, tensors: Mapping[str, torch.Tensor], fields: Mapping[str, object]) -> None:
        """A site has replied to its server."""


class HookedCurator(Curator):
    """Units from ``present`` up only fill the places of absent ones. They are in no sample, and so add zero."""

    def __init__(self, real: Curator, party: str, present: int, hooks: Hooks) -> None:
        super().__init__(real.plan, real.randomness)
        self.party, self.hooks, self._present = party, hooks, present

    def sample(self, name: str) -> Sample:
        real = super().sample(name)
        units = self.hooks.drawn(self.party, real.mechanism, real.units[real.units < self._present])
        return _HookedSample(self, real.mechanism, units)


class _HookedSample(Sample):
    _curator: HookedCurator

    def release(self, clipped: ClippedSum, channel: str | None = None) -> torch.Tensor:
        hooks, party, channel_key = self._curator.hooks, self._curator.party, (self.mechanism.name, channel)
        hooks.summed(party, channel_key, clipped)
        mean = super().release(clipped, channel)
        hooks.released(party, channel_key, mean * self.expected_size)
        return mean

    def entrust(self, clipped: ClippedSum, channel: str) -> torch.Tensor:
        hooks, party, channel_key = self._curator.hooks, self._curator.party, (self.mechanism.name, channel)
        hooks.summed(party, channel_key, clipped)
        total = super().entrust(clipped, channel)
        hooks.entrusted(party, channel_key)
        return total


class Chance:
    """An audit's own randomness: secret, or with a seed repeatable, and then still different in each training."""

    def __init__(self, insecure_seed: int | None) -> None:
        self._repeatable = insecure_seed is not None
        self.generator = Randomness(insecure_seed, "audit").generator

    def fresh_seed(self) -> int:
        return int(self.generator.integers(2**63))

    def noise_seed(self) -> int | None:
        return self.fresh_seed() if self._repeatable else None
