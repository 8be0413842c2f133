"""Stock transformers models, unmodified."""

import peft
import pytest
import torch
import transformers as hf
from support.clipping import assert_equal_sums, clip_and_sum, cross_entropy, unit_gradients

from hushtune.clipping import Clipper
from hushtune.clipping.sandbox import Exactly

TOWER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
VISION = {**TOWER, "image_size": 16, "patch_size": 4}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]}
TEXT = {**TOWER, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
CONFIGS = {
    "dinov2": lambda: hf.Dinov2Config(**VISION),
    "dinov2 with registers": lambda: hf.Dinov2WithRegistersConfig(**VISION, use_swiglu_ffn=True),
    "vit": lambda: hf.ViTConfig(**VISION),
    "resnet": lambda: hf.ResNetConfig(**RESNET),
    "resnet, basic blocks": lambda: hf.ResNetConfig(**RESNET, layer_type="basic"),
    "siglip": lambda: hf.SiglipConfig(vision_config=VISION, text_config=TEXT),
    "clip": lambda: hf.CLIPConfig(vision_config=VISION, text_config=TEXT),
    "mobilenet": lambda: hf.MobileNetV2Config(
        depth_multiplier=0.1, expand_ratio=1, finegrained_output=False, initializer_range=0.4
    ),
    "convnext": lambda: hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "swin": lambda: hf.SwinConfig(image_size=16, patch_size=2, embed_dim=8, depths=[2], num_heads=[2], window_size=4),
}


def classifier(family):
    config = CONFIGS[family]()
    config.num_labels = 3
    return hf.AutoModelForImageClassification.from_config(config)


@pytest.mark.parametrize("family", CONFIGS)
def test_family_equals_the_loop(family, check_against_loop):
    check_against_loop(classifier(family), torch.randn(8, 3, 16, 16))


def test_siglip_attention_pooling_equals_the_loop(check_against_loop):
    model = hf.SiglipVisionModel(hf.SiglipVisionConfig(**VISION))

    def loss_fn(output, targets):
        return torch.nn.functional.cross_entropy(output.pooler_output, targets, reduction="none")

    check_against_loop(model, torch.randn(8, 3, 16, 16), loss_fn=loss_fn)


@pytest.mark.parametrize(("family", "kind"), [("dinov2", torch.nn.Linear), ("resnet", torch.nn.Conv2d)])
def test_lora_equals_the_loop(family, kind, check_against_loop):
    model = classifier(family)
    layers = [name for name, module in model.named_modules() if isinstance(module, kind) and "classifier" not in name]
    config = peft.LoraConfig(r=2, target_modules=layers, modules_to_save=["classifier"], lora_dropout=0.1)
    check_against_loop(peft.get_peft_model(model, config), torch.randn(8, 3, 16, 16))


def test_interpolated_positions_equal_the_loop(check_against_loop):
    model, images, targets = (
        classifier("dinov2").double(),
        torch.randn(8, 3, 12, 12).double(),
        torch.arange(8) % 3,
    )
    wanted = clip_and_sum(unit_gradients(model, cross_entropy, images, targets), 0.1)
    assert_equal_sums(Clipper(model, cross_entropy, 0.1)(images, targets), wanted)
    # DINOv2 interpolates in float32 whatever its dtype, and rounding doesn't commute with a unit's mean.
    with Exactly():
        check_against_loop(model, images)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_training_mode_with_every_kind_of_dropout_stays_fast(attention):
    chances = {"drop_path_rate": 0.3, "hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.3}
    model = hf.Dinov2ForImageClassification(hf.Dinov2Config(**VISION, **chances, attn_implementation=attention))
    clipper = Clipper(model.train(), cross_entropy)
    assert clipper.preflight(torch.randn(1, 3, 16, 16), torch.zeros(1, dtype=torch.int64)).draws
    assert clipper.slow_reason is None
