"""A library that generates, as a process: `python library_peer.py LIBRARY MODEL THREADS`.

Each line in is [prompts, tokens], and each line out the seconds that generating them took. It
imports nothing of Tercet's, so that it can run in the library's own environment.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module

Generate = Callable[[list[list[int]], int], list[int]]  # gives the length of each reply


def transformers_peer(model: str, threads: int) -> Generate:
    torch, transformers = map(import_module, ("torch", "transformers"))
    torch.set_num_threads(threads)
    # Without bf16 instructions, float32 is its faster precision.
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def generate(prompts: list[list[int]], count: int) -> list[int]:
        tokens = torch.tensor(prompts)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        rows = network.generate(tokens, attention_mask=torch.ones_like(tokens), **lengths)
        return [len(row) - tokens.shape[1] for row in rows]

    return generate


def openvino_peer(model: str, threads: int) -> Generate:
    numpy, openvino, genai = map(import_module, ("numpy", "openvino", "openvino_genai"))
    scheduling = genai.SchedulerConfig()
    scheduling.cache_size = 2  # GB
    properties = {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
    pipeline = genai.ContinuousBatchingPipeline(model, scheduling, "CPU", properties)

    def generate(prompts: list[list[int]], count: int) -> list[int]:
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        tensors = [openvino.Tensor(numpy.array([prompt], numpy.int64)) for prompt in prompts]
        results = pipeline.generate(tensors, [config] * len(prompts))
        return [len(result.m_generation_ids[0]) for result in results]

    return generate


PEERS = {"transformers": transformers_peer, "openvino": openvino_peer}


def main() -> None:
    library, model, threads = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print their progress
    generate = PEERS[library](model, int(threads))
    for line in sys.stdin:
        prompts, count = json.loads(line)
        began = time.perf_counter()
        lengths = generate(prompts, count)
        seconds = time.perf_counter() - began
        assert lengths == [count] * len(prompts), f"asked for {count} tokens, and got {lengths}"
        print(seconds, file=answers, flush=True)


if __name__ == "__main__":
    main()
