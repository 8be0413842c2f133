"""A user's own modules, of kinds that a stock model never is."""

import pytest
import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset
from transformers import AutoModelForImageClassification

import hushtune
from hushtune.errors import ModelError

pytestmark = pytest.mark.usefixtures("blank_figures")


def tensors(count, scale=1):
    pixels = torch.rand(count, 3, 8, 8, generator=torch.Generator().manual_seed(count))
    return TensorDataset(scale * pixels, torch.arange(count) % 3)


def network(*first):
    torch.manual_seed(0)
    return nn.Sequential(*first, nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))


def released(run):
    return load_file(next((run.path / "release").rglob("model.safetensors")))


class Peak(nn.Module):
    """Records the largest value that it has seen, but none as small as a preflight's."""

    def __init__(self, start=50.0):
        super().__init__()
        self.register_buffer("peak", start and torch.tensor(start))

    def forward(self, pixels):
        if pixels.max() > (50 if self.peak is None else self.peak):
            self.peak = pixels.detach().max()
        return pixels / 255


@pytest.mark.parametrize(
    ("tune", "monitor", "start", "train", "test"),
    [
        ("lp", False, 50.0, 255, 1),
        ("lp", False, None, 255, 1),
        ("fft", True, 50.0, 1, 255),
        ("fft", False, 50.0, 1, 255),
        ("fft", False, None, 255, 1),
    ],
)
def test_a_buffer_that_only_real_images_change_is_never_released(tmp_path, tune, monitor, start, train, test):
    keywords = {"tune": tune, "monitor": monitor, "epochs": 1, "epsilon": 8, "out": tmp_path / "run"}
    run = hushtune.finetune(tensors(30, train), test=tensors(9, test), model=network(Peak(start)), **keywords)
    assert released(run).get("0.peak") == start


def test_nor_does_a_simulation_release_one_that_scoring_changes(tmp_path):
    keywords = {"method": "fedavg", "partition": "iid", "sites": 2, "rounds": 1, "tune": "fft", "epsilon": 8}
    run = hushtune.simulate(tensors(30), test=tensors(12, 255), model=network(Peak()), out=tmp_path / "run", **keywords)
    assert released(run)["0.peak"] == 50


class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = nn.Parameter(torch.zeros(3, 8, 8), requires_grad=False)

    def forward(self, pixels):
        if pixels.max() > 50:
            self.last.data.copy_(pixels[0])
        return pixels


def test_the_probe_releases_no_parameter_that_real_images_change(tmp_path):
    run = hushtune.finetune(tensors(30, 255), model=network(Keeper()), tune="lp", epsilon=8, out=tmp_path / "run")
    assert not released(run)["0.last"].any()


def test_nor_does_an_edited_stock_model(tmp_path, tiny_model, colours):
    def keep_a_plain_image(model, arguments):
        if arguments[0].std((2, 3)).min() < 0.2:  # Made-up images are noise, and padding is blank.
            model.last.data.copy_(arguments[0][0].mean())

    model = AutoModelForImageClassification.from_pretrained(tiny_model)
    model.last = nn.Parameter(torch.zeros(()), requires_grad=False)
    model.register_forward_pre_hook(keep_a_plain_image)
    run = hushtune.finetune(colours, model=model, tune="lp", precision="float32", epsilon=8, out=tmp_path / "run")
    assert released(run)["last"] == 0


@pytest.mark.parametrize("monitor", [False, True])
def test_nor_one_that_the_monitor_or_scoring_changes(tmp_path, monitor):
    keywords = {"tune": "fft", "monitor": monitor, "epochs": 1, "epsilon": 8, "out": tmp_path / "run"}
    run = hushtune.finetune(tensors(30), test=tensors(9, 255), model=network(Keeper()), **keywords)
    assert released(run)["0.last"].max() < 10  # It trains, on noise alone. Test images reach 255.


def test_nor_a_frozen_one_that_a_simulations_scoring_changes(tmp_path):
    keywords = {"method": "fedavg", "partition": "iid", "sites": 2, "rounds": 1, "tune": "lora", "epsilon": 8}
    model = network(Keeper()).insert(-1, nn.Linear(144, 144))
    run = hushtune.simulate(tensors(30), test=tensors(12, 255), model=model, out=tmp_path / "run", **keywords)
    assert not released(run)["0.last"].any()


class Rescale(nn.Module):
    """Takes pixels from 0 to 1, or from 0 to 255, and decides which for the whole batch or for each image."""

    def __init__(self, over):
        super().__init__()
        self.over = over

    def forward(self, pixels):
        return torch.where(pixels.amax(self.over, keepdim=True) > 100, pixels / 255, pixels)


@pytest.mark.parametrize("federated", [False, True])
def test_one_image_does_not_move_the_frozen_features_of_others(tmp_path, federated):
    data, weights = tensors(30), []
    data.tensors[0][0] *= 255
    train = hushtune.simulate if federated else hushtune.finetune
    keywords = {"method": "fedavg", "sites": 2, "rounds": 1} if federated else {}
    for over in ((1, 2, 3), (0, 1, 2, 3)):
        out, model = tmp_path / str(len(over)), network(Rescale(over))
        train(data, model=model, tune="lp", epsilon=8, insecure_noise_seed=0, out=out, **keywords)
        weights.append(load_file(next(out.rglob("model.safetensors"))))
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("buffer", [torch.ones(1, 4)[:, 0], torch.ones(()).expand(1), torch.empty_strided([0], [0])])
def test_a_buffer_of_odd_stride_is_no_obstacle(tmp_path, buffer):
    model = network()
    model.register_buffer("odd", buffer, persistent=False)
    assert hushtune.verify(hushtune.finetune(tensors(30), model=model, tune="lp", epsilon=8, out=tmp_path / "run").path)


def test_adapters_train_in_torchs_own_transformer_layer(tmp_path):
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.Sequential(nn.Flatten(2), nn.Linear(64, 16), block, nn.Flatten(), nn.Linear(48, 3))
    run = hushtune.finetune(tensors(30), model=model, tune="lora", lr=0.05, epsilon=8, out=tmp_path / "run")
    assert not torch.equal(load_file(run.path / "release/model.safetensors")["2.linear1.weight"], block.linear1.weight)


@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential])
def test_a_module_that_comes_with_peft_adapters_is_released_merged_and_loads(tmp_path, wrap):
    model = wrap(inject_adapter_in_model(LoraConfig(r=2, target_modules=["0"], init_lora_weights=False), network()))
    run = hushtune.finetune(tensors(30), model=model, tune="fft", epochs=1, epsilon=8, out=tmp_path / "run")
    assert not any("lora" in name for name in load_file(run.path / "release/model.safetensors"))
    assert not (run.path / "release/adapter").exists()  # It would leave out the other weights that trained.
    assert hushtune.load(run.path, model=model).classes == ["0", "1", "2"]


def test_a_peft_model_that_takes_no_more_adapters_is_told_the_remedy(tmp_path):
    model = get_peft_model(network(), LoraConfig(r=2, target_modules=["0"]))
    with pytest.raises(ModelError, match="merge them first"):
        hushtune.finetune(tensors(30), model=model, tune="lora", epsilon=8, out=tmp_path / "run")
