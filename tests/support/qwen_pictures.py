"""Tiny Qwen checkpoints that have a vision encoder, with transformers as their oracle."""

import json
import math
from dataclasses import dataclass

import torch
from PIL.Image import Image

from tests.support.converter import convert
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_text import write_text_side

START, PAD, END = IMAGE_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
# It takes content as text or as parts, as the published templates do.
TEMPLATE = (
    "{% set seen = namespace(count=0) %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'image' %}"
    "{% set seen.count = seen.count + 1 %}"
    "{{ 'Picture %d: ' % seen.count if add_vision_id }}" + START + PAD + END + "{% else %}"
    "{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PATCH, TOKEN_SIDE = 4, 8
ENCODER = {"depth": 2, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2}
ENCODER |= {"patch_size": PATCH, "num_position_embeddings": 25, "out_hidden_size": 72}
PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": 4 * TOKEN_SIDE**2, "longest_edge": 60 * TOKEN_SIDE**2},
    "patch_size": PATCH,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
# Of the 8 frequencies the columns have only one, so time takes their second turn.
ROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
ROPE |= {"mrope_section": [4, 3, 1]}
# llama.cpp gives a fourth axis the frequencies that the other three leave, so none may be left.
FOR_LLAMA_CPP = {"rope_parameters": ROPE | {"mrope_section": [3, 3, 2]}}
FOR_LLAMA_CPP |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
FOR_LLAMA_CPP |= {"full_attention_interval": 2}  # Older builds ignore the list of layer types.


def write_qwen_text_side(folder, template=TEMPLATE, encoder=ENCODER, processor=PROCESSOR):
    """All but the weights and the decoder's config. Returns the outer config."""
    tokenizer = write_text_side(folder, template=template, special=("<|im_start|>", *IMAGE_TOKENS))
    keys = ("vision_start_token_id", "image_token_id", "vision_end_token_id")
    outer = dict(zip(keys, map(tokenizer.token_to_id, IMAGE_TOKENS), strict=True))
    outer["vision_config"] = dict(encoder)
    (folder / "config.json").write_text(json.dumps(outer | {"model_type": "qwen3_5"}))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return outer


@dataclass(eq=False)
class TinyQwen:
    folder: object
    oracle: object = None

    @classmethod
    def write(cls, folder, model_type="qwen3_5", encoder=ENCODER, **config):
        outer = write_qwen_text_side(folder, encoder=encoder)
        config = {"head_dim": 32, "rope_parameters": ROPE} | config
        if model_type.startswith("qwen4"):  # RoPE turns 16 values of the indexer's heads too.
            config["indexer_head_dim"] = 20
        return cls(folder, write_tiny_model(folder, model_type, outer=outer, **config))

    def convert(self, *mmproj_types):
        """Write gguf/tiny-f32.gguf, and gguf/mmproj-TYPE.gguf for each type."""
        # llama.cpp needs a tokenizer that has merges.
        tokenizer = json.loads((file := self.folder / "tokenizer.json").read_text())
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
        vocabulary["ÿÿ"], tokenizer["model"]["merges"] = len(vocabulary), [["ÿ", "ÿ"]]
        file.write_text(json.dumps(tokenizer))
        (output := self.folder / "gguf").mkdir()
        files = [("tiny", "f32", "--no-mtp"), *(("mmproj", t, "--mmproj") for t in mmproj_types)]
        commands = (
            [self.folder, "--outtype", type, "--outfile", output / f"{name}-{type}.gguf", option]
            for name, type, option in files
        )
        convert(*commands, pre_tokenizer="gpt-2")

    def inputs(self, *messages, **template_arguments):
        """As transformers' processor, which needs torchvision for its videos, would give them.

        A message is a role, and then texts and Pillow images.
        """
        from transformers import PreTrainedTokenizerFast
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import (
            Qwen2VLImageProcessorPil,
        )

        if not hasattr(self, "tokenizer"):
            self.tokenizer = PreTrainedTokenizerFast.from_pretrained(self.folder)
            self.processor = Qwen2VLImageProcessorPil.from_pretrained(self.folder)
        shaped = [{"role": role, "content": [*map(_part, parts)]} for role, *parts in messages]
        text = self.tokenizer.apply_chat_template(
            shaped, add_generation_prompt=True, tokenize=False, **template_arguments
        )
        images = [part for message in messages for part in message if isinstance(part, Image)]
        inputs = dict(self.processor(images, return_tensors="pt")) if images else {}
        counts = [math.prod(grid) // 4 for grid in inputs.get("image_grid_thw", ())]
        pieces = zip(text.split(PAD), [*counts, 0], strict=True)
        spelt = "".join(piece + PAD * count for piece, count in pieces)
        return inputs | {"input_ids": torch.tensor([self.tokenizer.encode(spelt)])}

    def logits(self, messages, reply):
        """Those from which each of the reply's tokens is drawn."""
        inputs = self.inputs(*messages)
        is_image = inputs["input_ids"] == self.oracle.config.image_token_id
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(is_image.int(), (0, len(reply)))
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([reply])], dim=1)
        self.oracle.model.rope_deltas = None  # It would keep the last prompt's.
        with torch.no_grad():
            return self.oracle(**inputs, use_cache=False).logits[0, -len(reply) - 1 : -1]


def _part(part):
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
