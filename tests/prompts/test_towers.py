import pytest
import torch
from support.prompts import stock_text_features
from torch.testing import assert_close

from hushtune.federated.prompts.class_bias import ClassBias
from hushtune.federated.prompts.local import orthonormal
from hushtune.federated.prompts.texts import Texts
from hushtune.models.prompting import towers
from hushtune.models.prompting.images import ImageTower
from hushtune.models.prompting.model import DEFAULT_MODEL, PromptModel

NAMES = ["cat", "grand_piano", "ox", "sea horse"]
SENTENCES = ["a photo of a cat.", "a photo of a grand piano.", "a photo of a ox.", "a photo of a sea horse."]


def texts_of(name, length=None, precision="float32", classes=NAMES):
    return Texts(PromptModel(name, None, None, torch.device("cpu"), precision), "a photo of a {}.", classes, length)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_stock_logits(name, count):
    texts = texts_of(name, classes=NAMES[:count])
    model, pixels = texts.model, noise(1, *texts.model.preprocess.shape)
    tokens = model.tokenizer(
        SENTENCES[:count], padding="max_length", max_length=model.tower.context, return_tensors="pt"
    )
    ours = model.scale * ImageTower(model.network)(pixels) @ texts.exact(texts.start).T + model.bias
    assert_close(ours, model.network(**tokens, pixel_values=pixels).logits_per_image, atol=1e-4, rtol=0)


def test_an_untrained_prompt_gives_the_stock_logits(either):
    assert_stock_logits(either, 4)


@pytest.mark.hub
def test_an_untrained_prompt_gives_the_real_siglips_logits():
    assert_stock_logits(DEFAULT_MODEL, 2)


@pytest.mark.parametrize("values_at_once", [1, 10**7])
def test_features_and_gradients_equal_the_stock_towers_in_any_chunks(either, values_at_once, monkeypatch):
    monkeypatch.setattr(towers, "_VALUES_AT_ONCE", values_at_once)
    texts = texts_of(either)
    prompt = (texts.start + 0.02 * noise(*texts.start.shape)).requires_grad_()
    stock = stock_text_features(texts.model, SENTENCES, prompt)
    directions = noise(2, *stock.shape)
    run = texts.run(prompt)
    assert_close(run.features, stock.detach())
    wanted = [torch.autograd.grad(stock, prompt, direction, retain_graph=True)[0] for direction in directions]
    for _ in range(2):  # The second time, no activations are left.
        assert_close(run.pull_back(directions), torch.stack(wanted), atol=1e-4, rtol=1e-4)
    each = [torch.autograd.grad(stock[c], prompt, directions[0, c], retain_graph=True)[0] for c in range(4)]
    assert_close(texts.run(prompt, by_class=True).pull_back(directions[:1])[0], torch.stack(each), atol=1e-4, rtol=1e-4)


def test_bfloat16_is_for_training_only(either):
    fast, plain = texts_of(either, precision="bfloat16"), texts_of(either)
    assert torch.equal(fast.zero_shot, plain.zero_shot)
    assert 0 < (fast.run(fast.start).features - plain.zero_shot).norm(dim=1).max() < 0.05


def test_a_siglip_patch_is_the_pooling_head_on_that_token_alone(siglip):
    network, pixels = texts_of(siglip).model.network, noise(2, 3, 16, 16)
    tokens = network.vision_model(pixel_values=pixels).last_hidden_state
    alone = network.vision_model.head(tokens.flatten(0, 1)[:, None]).view_as(tokens)
    assert_close(ImageTower(network, patches=True)(pixels), torch.nn.functional.normalize(alone, dim=-1))


@pytest.mark.parametrize("length", [2, 16])
def test_a_prompt_of_another_length_ends_as_the_template_does(clip, length):
    texts, written = texts_of(clip, length), texts_of(clip)
    assert len(texts.start) == length
    assert torch.equal(texts.start[-2:], written.start[-2:])
    assert torch.equal(texts.zero_shot, written.zero_shot)


def test_settling_reaches_the_levels_within_the_given_columns(clip):
    texts = texts_of(clip)
    centre = torch.nn.functional.normalize(noise(texts.model.width), dim=0)
    levels = ClassBias(texts, centre, torch.tensor([0.6, -0.4, 0.2, 0.0]))
    assert levels.error(levels.imposed(texts.zero_shot)).abs().max() < 1e-4
    columns = orthonormal(noise(texts.length, 3))
    change = levels.settle(texts.start, columns) - texts.start
    assert levels.error(texts.zero_shot).abs().max() > 0.45
    assert levels.error(texts.exact(texts.start + change)).abs().max() < 0.15
    assert_close(columns @ columns.T @ change, change)


def test_names_that_read_the_same_get_a_warning(siglip, capsys):
    assert len(texts_of(siglip, classes=["猫", "犬", "ox"]).endings) == 3
    assert "'猫' and '犬' read the same" in capsys.readouterr().err
