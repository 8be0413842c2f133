"""Each image family of transformers gives a release or an uncharged refusal, as the table in docs/models.md says.

The probe is tried for every family. Set HUSHTUNE_ALL_MODES=1 to train every backbone too, which takes some minutes.
"""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from support.families import FAMILIES, by_the_card, write_checkpoint

import hushtune
from hushtune.errors import ModelError
from hushtune.privacy.ledger import Ledger

pytestmark = pytest.mark.usefixtures("blank_figures")

_ROWS = re.findall(r"^\| (`.*`) \| (.*) \| (.*) \|$", (Path(__file__).parents[2] / "docs/models.md").read_text(), re.M)
TABLE = {name: (modes, release) for names, modes, release in _ROWS for name in re.findall("`(.*?)`", names)}
ALWAYS_TRAINED = ("dinov3_vit", "vit_mae", "clip_vision_model", "efficientnet")
CASES = [(family, "lp") for family in FAMILIES]
CASES += [
    (f, mode) for f in (FAMILIES if os.getenv("HUSHTUNE_ALL_MODES") else ALWAYS_TRAINED) for mode in ("lora", "fft")
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "mode"), CASES)
def test_a_family_does_what_the_table_says(family, mode, colours, tmp_path):
    modes, release = TABLE.get(family, (None, None))  # A newer transformers may list more.
    try:
        model = write_checkpoint(family, tmp_path / "model")
    except Exception as error:
        assert modes in (None, "untested")
        pytest.skip(f"no tiny checkpoint can be made: {error}")
    short = {"epochs": 2} if mode == "lp" else {"epochs": 0.05, "batch_size": 6}
    try:
        run = hushtune.finetune(
            colours / "test", model=model, tune=mode, epsilon=8, out=tmp_path / "run", monitor=False, **short
        )
    except ModelError:
        assert not Ledger().entries() and not (tmp_path / "run").exists()
        assert modes is None or not (modes == "all" or f"`{mode}`" in modes)
        return
    assert modes in (None, "all") or f"`{mode}`" in modes
    image, folder = next(colours.rglob("*.png")), run.path / "release"
    assert release in (None, "encoder and head" if (folder / "head.safetensors").exists() else "stock classifier")
    assert hushtune.verify(folder)
    expected = hushtune.load(folder).predict_proba([image])
    np.testing.assert_allclose(by_the_card(folder, image).softmax(1), expected, atol=1e-4)
