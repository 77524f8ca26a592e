"""DeepSeek-V4.1's token map, which its safetensors leave to be worked out from the tokenizer.

An Engram hashes n-grams of mapped ids. Tokens that differ only in case, accents or the spaces
around them share one, and ids are numbered in the order of their first tokens.
"""

from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, normalizers

from tercet.model.errors import StartupError
from tercet.model.specs.families import deepseek_v41


def with_token_map(
    config: Mapping[str, Any], tokenizer: Callable[[], Tokenizer]
) -> Mapping[str, Any]:
    """Adds `engram_token_map` to the config of a model that has Engrams."""
    text = deepseek_v41.text_config(config)
    if config.get("model_type") != deepseek_v41.MODEL_TYPE or not text.get("engram_layer_ids"):
        return config
    tokens = token_map(tokenizer())
    found = len(tokens), len(set(tokens))
    if found != (stated := (text.get("vocab_size"), text.get("engram_compressed_vocab_size"))):
        raise StartupError(
            f"The tokenizer has {found[0]} tokens that the Engram maps to {found[1]}, and "
            f"config.json says {stated[0]!r:.20} and {stated[1]!r:.20}: use the files that came "
            "with these weights."
        )
    return {**config, "engram_token_map": tokens}


def token_map(tokenizer: Tokenizer) -> list[int]:
    steps = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents()]
    steps += [normalizers.Lowercase(), normalizers.Replace(Regex(r"[ \t\r\n]+"), " ")]
    fold, strip = normalizers.Sequence(steps).normalize_str, normalizers.Strip().normalize_str

    def spelling(token: int) -> str | None:
        text = tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text:  # It is part of a character, so only its bytes can tell it apart.
            return tokenizer.id_to_token(token)
        folded = fold(text)
        return (folded if folded == " " else strip(folded)) or text

    ids: dict[str | None, int] = {}
    return [ids.setdefault(spelling(n), len(ids)) for n in range(tokenizer.get_vocab_size())]
