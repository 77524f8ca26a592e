"""llama-server's and vLLM's flags, and what to give `tercet serve` instead.

They are refused rather than taken as aliases, since few mean quite the same here.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple


class Pointer(NamedTuple):
    llama_server: str  # its flags, with spaces between
    vllm: str
    advice: str


POINTERS = (
    Pointer("-m --model", "--model", "Give the model as the first argument: `tercet serve MODEL`."),
    Pointer(
        "-hf --hf-repo", "", "Give it as the first argument: `tercet serve OWNER/NAME:Q4_K_M`."
    ),
    Pointer("", "--revision", "Add it to the model's name: `tercet serve OWNER/NAME@REVISION`."),
    Pointer("-a --alias", "", "Use `--served-model-name`."),
    Pointer(
        "-c --ctx-size",
        "--max-model-len",
        "Use `--context-length` for one request's limit, and `--kv-memory` for what all share.",
    ),
    Pointer(
        "",
        "--gpu-memory-utilization --kv-cache-memory-bytes",
        "Use `--kv-memory`, with a size such as 8GiB.",
    ),
    Pointer("-np --parallel", "--max-num-seqs", "Use `--max-running`."),
    Pointer(
        "-ngl --gpu-layers --n-gpu-layers -ncmoe --n-cpu-moe",
        "--cpu-offload-gb",
        "Leave it out: `--device` chooses the CPU or a GPU, and experts that don't fit the GPU "
        "stay in RAM. To divide a dense model, run llama-server with `--command`.",
    ),
    Pointer("-sm --split-mode", "-tp --tensor-parallel-size", "Use `--tensor-parallel`."),
    Pointer("-t", "", "Use `--threads`."),
    Pointer(
        "-md --model-draft --spec-type",
        "--speculative-config",
        "Speculation is on by default, with any MTP head. `--draft-model` adds a draft model.",
    ),
    Pointer(
        "",
        "-q --quantization",
        "A quantized checkpoint is recognized. To quantize another as it loads, use `--quantize`.",
    ),
    Pointer("-ctk -ctv --cache-type-k --cache-type-v", "--kv-cache-dtype", "Use `--kv-dtype`."),
    Pointer(
        "-cram --cache-ram --slot-save-path --cache-reuse",
        "--enable-prefix-caching",
        "The prefix cache is always on, within `--kv-memory`. `--kv-disk` keeps it on disk too.",
    ),
    Pointer(
        "-b --batch-size -ub --ubatch-size",
        "--max-num-batched-tokens --enable-chunked-prefill",
        "Leave it out: prefill is always chunked, in steps that the server sizes itself.",
    ),
    Pointer(
        "--jinja",
        "--enable-auto-tool-choice --tool-call-parser --reasoning-parser",
        "Leave it out: the syntax of calls and reasoning is detected. `--format` overrides that.",
    ),
    Pointer("--chat-template-file", "", "Use `--chat-template`."),
    Pointer(
        "--temp --temperature --top-k --top-p --min-p --repeat-penalty",
        "--override-generation-config",
        """Use `--defaults '{"temperature": 0.2, "top_p": 0.9}'`.""",
    ),
    Pointer("", "--enable-lora --lora-modules", "Use `--lora`, which applies one adapter."),
    Pointer(
        "--embedding --embeddings --rerank --reranking",
        "--task --runner",
        "Leave it out: models for embeddings and reranking are recognized.",
    ),
    Pointer(
        "--models-dir --models-preset",
        "",
        "Give each model a `[models.NAME]` table in the `--config` file.",
    ),
    Pointer("-fa --flash-attn --metrics", "", "Leave it out: it is always on."),
    Pointer("", "--trust-remote-code", "Leave it out: a model's own Python code is never run."),
)


def explain_foreign_flags(words: Sequence[str]) -> list[str]:
    """A sentence or two for each of another server's flags on this command line."""
    flags = [word.partition("=")[0] for word in takewhile(lambda word: word != "--", words)]
    explanations = []
    for flag in dict.fromkeys(flags):
        for pointer in POINTERS:
            owners = {"llama-server": pointer.llama_server, "vLLM": pointer.vllm}
            if names := [f"{name}'s" for name, its in owners.items() if flag in its.split()]:
                explanations.append(f"{flag} is {' and '.join(names)} flag. {pointer.advice}")
    return explanations
