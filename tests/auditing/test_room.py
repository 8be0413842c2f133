"""An audit can't be resumed, so the room that it tries before the charge must cover its fullest moment."""

import gc

import pytest
from support.tiny import write_backbone, write_patients
from support.tiny_clip import write_tiny_clip
from torch.multiprocessing.reductions import StorageWeakRef

from hushtune.models import features
from hushtune.privacy.ledger import Ledger

# The options, and the images of each patient. A canary has 8, so the canaries' set is the smaller only with more.
SUBJECTS = {
    "patches": ({"method": "fedotp", "sites": 2, "rounds": 1}, 1),
    "tokens": ({"tune": "lp-norms", "epochs": 1}, 1),
    "tokens-at-sites": ({"method": "fedavg", "tune": "lp-norms", "sites": 2, "rounds": 2, "shadows": 4}, 9),
}


@pytest.fixture
def fullness(monkeypatch):
    """The numbers in all scratch files each time one is made, before the charge (False) and after it (True)."""
    real, files, seen = features.scratch, [], {False: [], True: []}

    def scratch(numbers):
        made = real(numbers)
        files.append((StorageWeakRef(made.untyped_storage()), numbers))
        seen[Ledger().begun].append(sum(size for file, size in files if not file.expired()))
        return made

    monkeypatch.setattr(features, "scratch", scratch)
    gc.disable()  # A full disk doesn't call the collector.
    yield seen
    gc.enable()


@pytest.mark.parametrize("subject", SUBJECTS)
def test_the_room_that_is_tried_covers_the_audit(audit, fullness, subject, tmp_path):
    options, each = SUBJECTS[subject]
    train, test = write_patients(tmp_path / "train", [each] * 64), write_patients(tmp_path / "test", [1] * 24, seed=1)
    folder = tmp_path / "model"
    model = write_tiny_clip(folder) if subject == "patches" else write_backbone(folder, blocks=3)
    audit(train, unit="patient", test=test, model=model, gradient_canaries=16, **{"shadows": 0} | options)
    tried, used = max(fullness[False]), max(fullness[True])
    assert used <= tried < 1.3 * used
