"""Drawn images, and a tiny Idefics3 checkpoint with transformers as its oracle."""

import base64
import io
import json
import random

from PIL import Image, ImageDraw, ImageFont

from tercet.model.protocol import Tile
from tests.support.tiny_text import write_text_side

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE, SIZE, TILE_TOKENS = 32, 96, 4  # the tiny model's: at most 3 by 3 tiles, and the whole
# Takes content only as a list of parts, as the published templates do.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:"
    "{% if message.content[0].type != 'image' %} {% endif %}"
    "{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_MARKERS = (
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
)


def noise(seed, size=(50, 30)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def shape(kind, colour, size=(400, 400)):
    image = Image.new("RGB", size, "white")
    box = (size[0] // 5, size[1] // 5, size[0] * 4 // 5, size[1] * 4 // 5)
    getattr(ImageDraw.Draw(image), kind)(box, fill=colour)
    return image


def sign(text, size=(600, 300)):
    image = Image.new("RGB", size, "white")
    font = ImageFont.load_default(size[1] // 3)
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), text, "black", font, anchor="mm")
    return image


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def in_base64(image):
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{in_base64(image)}"


def write_vision_text_side(folder, model_type="idefics3", template=TEMPLATE, **processor):
    """All but the weights. Returns the config."""
    tokenizer = write_text_side(
        folder, template=template, eos="<end_of_utterance>", special=_MARKERS
    )
    text = {
        "model_type": "llama",
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "pad_token_id": 0,
    }
    tower = {
        "hidden_size": 24,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "image_size": SIDE,
        "patch_size": 7,  # which leaves a remainder, as SmolVLM-2B's does
    }
    config = {
        "model_type": model_type,
        "text_config": text,
        "vision_config": tower,
        "scale_factor": 2,
        "image_token_id": tokenizer.token_to_id("<image>"),
    }
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"size": {"longest_edge": SIZE}, "max_image_size": {"longest_edge": SIDE}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | processor))
    return config


def write_vision_model(folder, model_type="idefics3"):
    """A checkpoint that can be served. Returns the transformers model."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.for_model(**write_vision_text_side(folder, model_type))
    model = AutoModelForImageTextToText.from_config(config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            spread = 1.5 * parameter[0].numel() ** -0.5 if parameter.dim() > 1 else 0.2
            values = torch.randn(parameter.shape, generator=generator) * spread
            parameter.data = values + ("norm" in name and name.endswith("weight"))
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    return model.eval()


def their_processor(folder, tile_tokens=TILE_TOKENS):
    from transformers import AutoTokenizer, Idefics3Processor
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    tokenizer = AutoTokenizer.from_pretrained(folder)
    images = Idefics3ImageProcessorPil.from_pretrained(folder)
    return Idefics3Processor(images, tokenizer, tile_tokens, tokenizer.chat_template)


def their_inputs(processor, *parts, **options):
    """Of one user message, whose parts are texts and Pillow images."""
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
    ]
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)]
    return processor(text=text, images=[images] if images else None, return_tensors="pt", **options)


def give_vision_encoder(network, encode):
    """Makes a text network one that `SupportsMultimodal`, with tiles of two tokens."""
    network.encode, network.max_tile_tokens = encode, 2
    network.takes, network.largest_tile = lambda tile: True, lambda: Tile(0, 2, b"", b"rgb")
