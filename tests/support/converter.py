"""llama.cpp's own converter, from the source tree that LLAMA_CPP_SOURCE names.

The converter comes with a gguf package of its own, so it runs in another process: this file.
"""

import json
import os
import subprocess
import sys
from pathlib import Path


def llama_source():
    from tests.support.programs import missing  # The other process can't import it.

    return Path(os.environ.get("LLAMA_CPP_SOURCE") or missing("llama.cpp's source"))


def convert(*commands, vocabulary=True, pre_tokenizer=None):
    """Each command is the arguments of convert_hf_to_gguf.py. One process runs them all.

    Without `vocabulary`, each token is spelt as its id, which is enough for llama-server to start.
    With a `pre_tokenizer`, the tokenizer may be any byte-level one, whatever the family.
    """
    source = llama_source()
    job = json.dumps([commands, vocabulary, pre_tokenizer], default=str)
    paths = {"PYTHONPATH": os.pathsep.join([str(source), str(source / "gguf-py")])}
    child = subprocess.run(
        [sys.executable, "-P", __file__, job],
        env=os.environ | paths | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr[-3000:]


def _set_numbers_as_vocabulary(converter):
    config, writer = converter.hparams, converter.gguf_writer
    writer.add_tokenizer_model("llama")
    writer.add_token_list(
        list(map(str, range(config.get("unpadded_vocab_size", config["vocab_size"]))))
    )


def _run(commands, vocabulary, pre_tokenizer):
    import convert_hf_to_gguf
    from conversion.base import TextModel
    from gguf import TensorNameMap

    find_class = convert_hf_to_gguf.get_model_class
    set_vocabulary = TextModel._set_vocab_gpt2 if pre_tokenizer else _set_numbers_as_vocabulary

    def with_our_vocabulary(*arguments, **options):
        """The converter refuses any tokenizer that is not a published model's."""
        found = find_class(*arguments, **options)
        for converter in (found, getattr(found, "Ministral3Model", found)):
            converter.set_vocab = set_vocabulary
        return found

    if pre_tokenizer:
        TextModel.get_vocab_base_pre = lambda converter, tokenizer: pre_tokenizer
    if pre_tokenizer or not vocabulary:
        convert_hf_to_gguf.get_model_class = with_our_vocabulary
    names = TensorNameMap.block_mappings_cfg
    for arguments in commands:
        TensorNameMap.block_mappings_cfg = dict(names)  # Some architectures overwrite these.
        sys.argv[1:] = arguments
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    _run(*json.loads(sys.argv[1]))
