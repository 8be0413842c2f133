import numpy as np
import pytest
import torch
from PIL import Image
from support.tiny import FAMILIES, picture, write_backbone, write_folders
from torch import nn

from hushtune.data import load_data
from hushtune.errors import ModelError
from hushtune.models import cache
from hushtune.models.features import Encoder
from hushtune.models.sources import load_backbone
from hushtune.options.data import DataOptions
from hushtune.support.files import cache_folder

CPU = torch.device("cpu")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [None, 24])
def test_preprocessing_equals_the_stock_processors(tmp_path, family, size):
    backbone, generator = load_backbone(write_backbone(tmp_path, family), image_size=size), np.random.default_rng(0)
    pictures = [picture("red", generator, shape) for shape in [(5, 9), (32, 32), (101, 47), (47, 300)]]
    expected = backbone.processor(pictures, return_tensors="pt")["pixel_values"]
    assert expected.shape[-1] == (size or 32)
    torch.testing.assert_close(backbone.preprocess(pictures), expected, atol=1e-5, rtol=0)


def test_a_resized_position_table_gives_the_stock_models_features(tiny_model):
    pixels = torch.randn(2, 3, 24, 24)
    torch.testing.assert_close(load_backbone(tiny_model, image_size=24)(pixels), load_backbone(tiny_model)(pixels))


def test_a_long_strip_is_not_enlarged_whole(tiny_model):
    assert load_backbone(tiny_model).preprocess.fit(Image.new("RGB", (1, 400_000), "red")).getpixel((5, 5))[0] == 255


@pytest.fixture(params=[1, 2, 3, 5])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_features_equal_a_loop_and_do_not_depend_on_the_batch(tiny_model, colours, precision, threads):
    backbone, images = load_backbone(tiny_model), load_data(colours, DataOptions()).train
    encoder = Encoder.of(backbone, CPU, precision, cached=False)
    together = encoder.extract(images)
    # With several threads the matrix library may round by a row's place in the batch, so image 3 keeps its place.
    assert torch.equal(encoder.extract(images.subset([77, 78, 79, 3]))[3], together[3])
    one_by_one = torch.cat([backbone(backbone.preprocess([images.image(index)])) for index in range(10)])
    torch.testing.assert_close(together[:10], one_by_one, rtol=0, atol=1e-5 if precision == "float32" else 0.05)


def test_the_cache_follows_content_weights_and_preprocessing(tiny_model, tmp_path, monkeypatch):
    root = write_folders(tmp_path, train=2, test=0)
    encoded = []
    original = Encoder._batches
    monkeypatch.setattr(Encoder, "_batches", lambda *a: encoded.append(len(a[2])) or original(*a))

    def extract(backbone):
        return Encoder.of(backbone, CPU).extract(load_data(root, DataOptions()).train)

    backbone = load_backbone(tiny_model)
    first = extract(backbone)
    assert torch.equal(extract(load_backbone(tiny_model, seed=5)), first)
    picture("red", np.random.default_rng(9)).save(root / "train" / "blue" / "0.png")
    assert (extract(backbone) != first).any(1).tolist() == [True] + [False] * 5
    extract(load_backbone(tiny_model, image_size=16))
    next(backbone.parameters()).add_(1)
    extract(backbone)
    assert encoded == [6, 0, 1, 6, 6]
    assert cache_folder().stat().st_mode & 0o777 == 0o700
    (cache_folder() / "ledger.sqlite").write_text("kept")
    assert sorted(entry.images for entry in cache.purge()) == [6, 6, 7]
    assert [path.name for path in cache_folder().iterdir()] == ["ledger.sqlite"]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, pixels):
        self.seen += pixels.sum()
        return pixels


class Forwards(nn.Module):
    def forward(self, pixels):
        return pixels.cumsum(0)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (Forwards(), "other images"),
        (nn.BatchNorm2d(3, track_running_stats=False), "other images"),
        (Counting(), "0.seen"),
    ],
)
def test_an_encoder_that_mixes_or_records_images_is_refused(layer, message):
    backbone = load_backbone(nn.Sequential(layer, nn.Flatten(), nn.Linear(48, 2)), image_size=4)
    with pytest.raises(ModelError, match=message):
        _ = Encoder.of(backbone, CPU).synthetic_features
