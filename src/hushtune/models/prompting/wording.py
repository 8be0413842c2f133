"""From a template and class names to tokens: those that a prompt replaces, and each class's own."""

from collections.abc import Sequence
from typing import Any

from hushtune.errors import OptionError
from hushtune.models.prompting.towers import Endings, TextTower
from hushtune.support import console


def spoken(name: str) -> str:
    """A folder's name as words. SigLIP's tokenizer would drop these signs, and run the words together."""
    return " ".join(name.replace("_", " ").replace("/", " ").split())


def _tokens(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"])


def opening_tokens(tokenizer: Any, template: str) -> list[int]:
    """The words before the class name."""
    tokens = _tokens(tokenizer, template.partition("{}")[0].strip())
    if not tokens:
        raise OptionError(
            f"The --template {template!r} has no words before the class name for a prompt to start from. "
            "Write it as in 'a photo of a {}.'"
        )
    return tokens


def stretched(tokens: Sequence[int], length: int) -> list[int]:
    """The last ``length`` of the tokens, repeated as needed, so that the same words meet the class name."""
    return [tokens[place % len(tokens)] for place in range(-length, 0)]


def class_endings(tower: TextTower, tokenizer: Any, template: str, classes: Sequence[str], length: int) -> Endings:
    """Each class's name, the rest of the template and the end token, checked against a prompt of ``length``."""
    room = tower.context - tower.lead - length
    if room < 2:
        raise OptionError(
            f"A prompt of {length} tokens leaves no room for a class name in the model's context of "
            f"{tower.context}. Give a smaller --prompt-length or a shorter --template."
        )
    endings: list[tuple[int, ...]] = []
    readers: dict[tuple[int, ...], list[str]] = {}
    for name in classes:
        ending = (*_tokens(tokenizer, spoken(name) + template.partition("{}")[2]), tokenizer.eos_token_id)
        if len(ending) > room:
            raise OptionError(
                f"The class name {name[:80]!r} is too long: it needs {len(ending)} tokens, and the model's context "
                f"of {tower.context} has room for {room} after the prompt. Shorten the name, or the prompt "
                "(--prompt-length, --template)."
            )
        endings.append(ending)
        readers.setdefault(ending, []).append(name)
    if alike := next((names for names in readers.values() if len(names) > 1), None):
        console.warn(
            f"The classes {alike[0]!r} and {alike[1]!r} read the same to the model's tokenizer, so no prompt can "
            "tell them apart. Give them different names in plain English words."
        )
    return endings
