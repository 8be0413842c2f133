"""An audit can't be resumed, so the room that it tries before the charge must cover its fullest moment."""

import gc

import pytest
from support.tiny import write_backbone, write_patients
from support.tiny_clip import write_tiny_clip
from torch.multiprocessing.reductions import StorageWeakRef

from hushtune.models import features
from hushtune.models.cache import list_entries
from hushtune.privacy.ledger import Ledger

PATCH_NUMBERS = 96  # Of an image, in the tiny CLIP.
UNEVEN = [500] + [1] * 63  # With this seed, the large patient is in the attacked half, and so in two at once.
# The options, and each patient's images.
SUBJECTS = {
    "patches": ({"method": "fedotp", "partition": "column:ward", "rounds": 1}, [1] * 64),
    "tokens": ({"tune": "lp-norms", "epochs": 1}, [1] * 64),
    "tokens-at-sites": ({"method": "fedavg", "tune": "lp-norms", "sites": 2, "rounds": 2, "shadows": 4}, UNEVEN),
}


@pytest.fixture
def fullness(monkeypatch):
    """The numbers in the cached patches and all scratch files as one is made, by whether the charge came before."""
    real, files, seen = features.scratch, [], {False: [], True: []}

    def scratch(numbers):
        made = real(numbers)
        files.append((StorageWeakRef(made.untyped_storage()), numbers))
        cached = sum(entry.images for entry in list_entries() if "patches" in entry.description) * PATCH_NUMBERS
        seen[Ledger().begun].append(cached + sum(size for file, size in files if not file.expired()))
        return made

    monkeypatch.setattr(features, "scratch", scratch)
    gc.disable()  # A full disk doesn't call the collector.
    yield seen
    gc.enable()


@pytest.mark.parametrize("subject", SUBJECTS)
def test_the_room_that_is_tried_covers_the_audit(audit, fullness, subject, tmp_path):
    options, each = SUBJECTS[subject]
    train, test = write_patients(tmp_path / "train", each), write_patients(tmp_path / "test", [1] * 96, seed=1)
    header, *rows = train.read_text().split()  # The test images name no ward, so all wards share them.
    train.write_text("\n".join([f"{header},ward", *(f"{row},ward-{'AB'[n % 2]}" for n, row in enumerate(rows))]))
    folder = tmp_path / "model"
    model = write_tiny_clip(folder) if subject == "patches" else write_backbone(folder, blocks=3)
    audit(
        train,
        unit="patient",
        test=test,
        model=model,
        gradient_canaries=16,
        **{"shadows": 0, "insecure_noise_seed": 3} | options,
    )
    tried, used = max(fullness[False]), max(fullness[True])
    assert used <= tried < 1.25 * used
