"""Small GGUF files, written by the gguf package: a Llama with a token for each byte."""

import gguf
import numpy as np
from tokenizers import pre_tokenizers

from tests.support.tiny_text import CHATML

HIDDEN, INNER, HEADS, KV_HEADS, LAYERS = 64, 128, 4, 2, 2
TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "<|im_start|>", "<|im_end|>"]
METADATA = {
    "llama.block_count": LAYERS,
    "llama.context_length": 512,
    "llama.embedding_length": HIDDEN,
    "llama.feed_forward_length": INNER,
    "llama.attention.head_count": HEADS,
    "llama.attention.head_count_kv": KV_HEADS,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "llama.rope.freq_base": 500.0,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [1] * 257 + [3, 3],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.eos_token_id": TOKENS.index("<|im_end|>"),
    "tokenizer.chat_template": CHATML,
}


def random_tensors(seed=0):
    """In float32, by their names in GGUF."""
    kv = HIDDEN // HEADS * KV_HEADS
    layer = {"attn_norm": (HIDDEN,), "attn_q": (HIDDEN, HIDDEN), "attn_k": (kv, HIDDEN)}
    layer |= {"attn_v": (kv, HIDDEN), "attn_output": (HIDDEN, HIDDEN), "ffn_norm": (HIDDEN,)}
    layer |= {"ffn_gate": (INNER, HIDDEN), "ffn_up": (INNER, HIDDEN), "ffn_down": (HIDDEN, INNER)}
    shapes = {"token_embd": (len(TOKENS), HIDDEN), "output_norm": (HIDDEN,)}
    shapes |= {f"blk.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    generator = np.random.default_rng(seed)
    return {
        f"{name}.weight": 0.15 * generator.standard_normal(shape, np.float32) + ("norm" in name)
        for name, shape in shapes.items()
    }


def quantized(values, type_name):
    """What `write_gguf` takes for a tensor that is not plain floats."""
    kind = gguf.GGMLQuantizationType[type_name]
    return gguf.quantize(values, kind), kind


def write_gguf(path, metadata=(), tensors=(), architecture="llama", **splitting):
    """`metadata` and `tensors` are changes to the usual ones, where None removes one."""
    metadata, tensors = METADATA | dict(metadata), random_tensors() | dict(tensors)
    return write_file(path, architecture, metadata, tensors, **splitting)


def rewrite_file(source, target, change_tensor, metadata=()):
    """`change_tensor` takes a `ReaderTensor`, and gives its new data and type."""
    reader, changes = gguf.GGUFReader(source), dict(metadata)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(target, architecture)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            value = changes.get(key.removeprefix(f"{architecture}."), field.contents())
            writer.add_key_value(key, value, *field.types)
    for tensor in reader.tensors:
        data, type = change_tensor(tensor)
        writer.add_tensor(tensor.name, data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def write_file(path, architecture, metadata, tensors, **splitting):
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
