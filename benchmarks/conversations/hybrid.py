"""Hybrids with Qwen3.5's architecture, random weights and SmolLM3's tokenizer.

What a prefix cache does depends on a prompt's tokens and on the sizes of KV and state, and not on
the values of the weights.
"""

import json
import shutil
from pathlib import Path

import torch

from tercet.model.checkpoint.fetch import fetch_text_side
from tests.support.converter import convert
from tests.support.prompts import SMOLLM3_3B
from tests.support.tiny_models import write_tiny_model

CONTEXT_LENGTH = 131_072
_PERIOD = ["linear_attention"] * 3 + ["full_attention"]
_TEMPLATE = Path(__file__).parents[2] / "tests" / "support" / "coder_template.jinja"
TEMPLATE_HELP = "a chat template with Qwen3.5's syntax; by default, one that keeps all reasoning"


def write_text_files(folder: Path, template: Path | None = None) -> None:
    folder.mkdir(exist_ok=True)
    text_side = fetch_text_side(SMOLLM3_3B).folder
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copyfile(text_side / name, folder / name)
    shutil.copyfile(template or _TEMPLATE, folder / "chat_template.jinja")


def write_hybrid(folder: Path, periods: int, template: Path | None = None, **widths: int) -> None:
    """A period is three layers of delta net and one of attention. `widths` are config fields."""
    write_text_files(folder, template)
    write_tiny_model(  # type: ignore[no-untyped-call]
        folder,
        "qwen3_5",
        dtype=torch.bfloat16,
        vocab_size=128_256,
        tie_word_embeddings=True,
        max_position_embeddings=CONTEXT_LENGTH,
        num_hidden_layers=periods * len(_PERIOD),
        layer_types=periods * _PERIOD,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        **widths,
    )


def convert_to_gguf(folder: Path, file: Path) -> None:
    """By llama.cpp's converter. The folder can't be served afterwards."""
    # For its real model type transformers loads Qwen's tokenizer, whatever the folder has.
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "unknown"}
    (folder / "config.json").write_text(json.dumps(config))
    convert([folder, "--outfile", file, "--no-mtp"])  # type: ignore[no-untyped-call]
