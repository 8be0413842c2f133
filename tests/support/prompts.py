"""Small federations for the prompt tests."""

import numpy as np
import torch
from PIL import Image

from hushtune.data import load_data
from hushtune.federated.prompts.method import PromptMethod
from hushtune.federated.protocol import Federation
from hushtune.federated.simulation import Simulation
from hushtune.options.data import DataOptions
from hushtune.options.simulate import MethodOptions

CLASSES = ("blue", "dark_green", "red")


def write_colours(root, counts=(("train", 30), ("test", 8))):
    """Class folders of noisy colour squares, and train.csv, in which patients have from one to three images."""
    generator, rows = np.random.default_rng(0), ["path,label,patient"]
    for split, count in counts:
        for label, name in enumerate(CLASSES):
            (root / "images" / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = generator.integers(0, 100, (16, 16, 3), dtype=np.uint8)
                pixels[..., 2 - label] += 120
                path = f"images/{split}/{name}/{number}.png"
                Image.fromarray(pixels).save(root / path)
                rows += [f"{path},{name},p{number}-{label if number % 2 else max(label, 1) * (number % 4)}"]
    (root / "train.csv").write_text("\n".join(row for row in rows if "/test/" not in row))
    return root


def read_patients(root):
    return load_data(root / "train.csv", DataOptions(unit="patient")).train


def dealt(images, sizes):
    """Sites of so many units each."""
    order = np.random.default_rng(0).permutation(images.unit_count)
    parts = np.split(order, np.cumsum(sizes))[:-1]
    return {f"s{n}": images.subset(np.flatnonzero(np.isin(images.units, part))) for n, part in enumerate(parts)}


def method_for(sites, model, **options):
    options = MethodOptions.build(**{"method": "dp-fpl", "epsilon": 8, "rounds": 2, "model": model} | options)
    classes = next(iter(sites.values())).classes
    return PromptMethod(Federation(options, classes, {name: images.unit_count for name, images in sites.items()}))


def simulation_of(sites, model, **options):
    return Simulation(method_for(sites, model, **options), sites)


def stock_text_features(model, texts, prompt=None):
    """By transformers alone, with ``prompt`` put in place of the first words."""
    network, clip = model.network, model.network.config.model_type == "clip"
    length = network.config.text_config.max_position_embeddings
    tokens = model.tokenizer(texts, padding="max_length", max_length=length, return_tensors="pt")["input_ids"]

    def replace(module, inputs, output):
        start = int(clip)
        return torch.cat([output[:, :start], prompt.expand(len(output), -1, -1), output[:, start + len(prompt) :]], 1)

    hooks = [] if prompt is None else [network.text_model.embeddings.token_embedding.register_forward_hook(replace)]
    try:
        return torch.nn.functional.normalize(network.get_text_features(input_ids=tokens).pooler_output, dim=1)
    finally:
        for hook in hooks:
            hook.remove()


def clipped(vector, bound):
    return vector * min(1.0, bound / float(vector.norm()))
