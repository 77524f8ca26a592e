"""Tiny checkpoints with a multi-token prediction head, whose oracle is transformers' `MtpModel`."""

import json
import re
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from tercet.model.compute.models.loading import load_mtp_head, load_network
from tercet.model.compute.spec_decode.draft_runner import DraftRunner
from tercet.model.protocol import WorkerConfig
from tests.support.batches import make_batch
from tests.support.exactness import assert_close, random_tokens
from tests.support.speculation import draft_sequence
from tests.support.tiny_models import write_tiny_model

QWEN = {"layer_types": ["linear_attention"] * 2 + ["full_attention"]}


def write_model_with_head(folder, family, **changes):
    """Returns the oracles of the model and of its head."""
    model, prefix = write_with_head(folder, family, **changes)
    return model, _load_oracle(folder, model, prefix)


def write_with_head(folder, family, **changes):
    """The head's tensors have their published names, and its layer is shaped like the last."""
    is_qwen = family.startswith("qwen")
    model = write_tiny_model(folder, family, **(changes | QWEN if is_qwen else changes))
    config, tensors = model.config.get_text_config(), load_file(folder / "model.safetensors")
    count, hidden = config.num_hidden_layers, config.hidden_size
    own = "mtp" if is_qwen else f"model.layers.{count}"
    names = ("enorm", "hnorm", "shared_head.norm", "eh_proj")
    if is_qwen:
        names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")
    generator = torch.Generator().manual_seed(1)
    head = {f"{own}.{n}.weight": 1 + torch.randn(hidden, generator=generator) / 5 for n in names}
    head[f"{own}.{names[-1]}.weight"] = torch.randn(hidden, 2 * hidden, generator=generator) / 9
    for name, tensor in tensors.items():
        if part := re.fullmatch(rf"model\.(?:language_model\.)?layers\.{count - 1}\.(.+)", name):
            head[f"{own}{'.layers.0' if is_qwen else ''}.{part[1]}"] = tensor.flip(-1)
    save_file(tensors | head, folder / "model.safetensors", {"format": "pt"})
    if not is_qwen:
        stated = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(stated | {"num_nextn_predict_layers": 1}))
    return model, own


def _load_oracle(folder, model, prefix):
    """transformers finds the head's tensors by its own table of names."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.modeling_layers import MtpModel

    config = model.config.get_text_config()
    model.config.name_or_path, model.config.dtype = str(folder), torch.float32
    model._keys_to_ignore_on_load_unexpected = [rf"^{re.escape(prefix)}\."]
    if config.model_type == "qwen3_5_moe_text":  # Its own table misses a head's experts.
        model._weight_conversions = get_checkpoint_conversion_mapping("qwen2_moe")
    config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
    return MtpModel.from_pretrained(model).float().eval()


@torch.inference_mode()
def assert_head_is_exact(checkpoint, spec, model, oracle):
    """Drafts of three tokens, after a prompt and again after each of a few real steps."""
    settings = {"quantize": "none", "dtype": "float32", "device": "cpu"}
    network = load_network(checkpoint, threads=1, **settings)
    network.allocate_kv(4, 1)
    head = load_mtp_head(checkpoint, spec, network, WorkerConfig("", (), **settings), threads=1)
    runner, text, rows = (
        DraftRunner(head, network.vocab_size, head.combine),
        random_tokens(50, 0),
        [],
    )
    batch = make_batch([(text, 0, range(4))])
    hidden = network.forward(replace(batch, states=torch.zeros(1).int()))
    their_hidden = model.base_model(torch.tensor([text]), use_cache=False).last_hidden_state
    sequence = draft_sequence([])
    sequence.draw = lambda row, _: rows.append(torch.tensor(row)) or int(row.argmax())
    for length in (40, 41, 45):
        first = sequence.hidden.end
        sequence.hidden.append(first, hidden[first : length - 1], runner.num_hidden_states)
        sequence.tokens.extend(text[len(sequence.tokens) : length])
        assert runner.admit(sequence)
        tokens, previous = text[1:length], their_hidden[:, : length - 1]
        for advance in (runner.begin, runner.extend, runner.extend):
            drafted = advance([sequence])[sequence]
            positions = torch.arange(1, len(tokens) + 1)[None]
            out = oracle.forward_layer(0, previous, positions, None, torch.tensor([tokens]))
            assert_close(rows[-1], oracle.shared_head(out[0, -1]))
            tokens, previous = [*tokens, drafted.token], torch.cat([previous, out[:, -1:]], dim=1)
