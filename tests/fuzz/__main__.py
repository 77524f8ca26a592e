"""Fuzz under atheris, guided by coverage: `python -m tests.fuzz [TARGET ...] [--seconds 300]`

Each target runs in a process of its own. An input that fails or hangs is saved, and
`python -m tests.fuzz TARGET --replay FILE` runs it again.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

from tests.fuzz.mutations import mutate

_HANG_SECONDS = 20
_LONGEST_INPUT = 2**14


def fuzz(name, seconds, folder):
    with atheris.instrument_imports(include=["wire", "model", "actors"]):
        from tests.fuzz.targets import TARGETS
    target = TARGETS[name]
    examples, corpus = target.examples(), folder / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, example in enumerate(examples):
        (corpus / f"example-{number}").write_bytes(example)

    def mutator(data, max_size, seed):
        if seed % 3:
            return mutate(data, examples, random.Random(seed))[:max_size]
        return atheris.Mutate(data, max_size)

    flags = {
        "max_total_time": seconds,
        "timeout": _HANG_SECONDS,
        "max_len": _LONGEST_INPUT,
        "artifact_prefix": f"{folder}/{name}-",
        "verbosity": 0,
        "print_final_stats": 1,
    }
    arguments = [sys.argv[0], str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, lambda data: target(data) and None, custom_mutator=mutator)
    atheris.Fuzz()  # never returns


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="by default, all of them")
    parser.add_argument("--seconds", type=int, default=300, help="for each target")
    parser.add_argument("--folder", type=Path, help="keeps the corpus and the failures")
    parser.add_argument("--replay", type=Path)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        fuzz(*options.targets, options.seconds, options.folder)
    from tests.fuzz.targets import TARGETS

    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"{unknown.pop()} is not one of {', '.join(TARGETS)}")
    if options.replay:
        if len(options.targets) != 1:
            parser.error("--replay needs one target")
        print(TARGETS[options.targets[0]](options.replay.read_bytes()))
        return
    folder, failed = options.folder or tempfile.mkdtemp(prefix="tercet-fuzz-"), []
    for name in options.targets or TARGETS:
        print(f"== {name}", flush=True)
        command = [sys.executable, "-m", "tests.fuzz", name, "--child", f"--folder={folder}"]
        if subprocess.run([*command, f"--seconds={options.seconds}"]).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}. The inputs are in {folder}.")


main()
