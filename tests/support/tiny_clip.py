"""Tiny random image–text models, written to a folder with tokenizer and processor, with no network."""

import io
import string

import sentencepiece
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from hushtune.models.hub import quietly

_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION = _LAYERS | {"image_size": 16, "patch_size": 8}


def write_tiny_clip(folder, seed=0):
    """A token is a character, and the context holds 48. Returns the folder as text, for ``--model``."""
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(letter + "</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({token: place for place, token in enumerate(tokens)}, [])
    special = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    text = _LAYERS | special | {"vocab_size": len(tokens), "max_position_embeddings": 48}
    with quietly():
        config = transformers.CLIPConfig(text_config=text, vision_config=_VISION, projection_dim=24)
        processor = transformers.CLIPImageProcessorPil(
            size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}
        )
        return _write(folder, transformers.CLIPModel, config, tokenizer, processor, seed)


def write_tiny_siglip(folder, seed=0):
    """A token is a character, and the context holds 40. Returns the folder as text, for ``--model``."""
    folder.mkdir(parents=True, exist_ok=True)
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(string.ascii_lowercase + string.digits)]),
        model_writer=pieces,
        model_type="char",
        vocab_size=40,
        minloglevel=2,
        num_threads=1,
    )
    (folder / "spiece.model").write_bytes(pieces.getvalue())
    tokenizer = transformers.SiglipTokenizer(
        str(folder / "spiece.model"), model_max_length=40, model_input_names=["input_ids"]
    )
    special = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    text = _LAYERS | special | {"vocab_size": 40, "max_position_embeddings": 40}
    with quietly():
        config = transformers.SiglipConfig(text_config=text, vision_config=_VISION)
        processor = transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16})
        return _write(folder, transformers.SiglipModel, config, tokenizer, processor, seed)


def _write(folder, kind, config, tokenizer, processor, seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = kind(config)
        for name, parameter in model.named_parameters():
            if name.endswith(".bias"):  # They start at zero, which would hide a forgotten one.
                parameter.data.normal_(std=0.02)
    model.logit_scale.data.fill_(4.0)  # As in trained models, a small change of cosine decides the class.
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return str(folder)
