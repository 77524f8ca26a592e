"""Write the manual's tables that come from the code: `python -m tests.support.generated_docs`"""

import re
from pathlib import Path

from tercet.ops.foreign_flags import POINTERS
from tercet.ops.serve import shown_default
from tercet.ops.setting_groups import setting_groups
from tercet.ops.settings import Settings

DOCS = Path(__file__).parents[2] / "docs"
_START = "<!-- From here to the next comment, `python -m tests.support.generated_docs` writes. -->"
_END = "<!-- The generated part ends. -->"
# Where the manual says more about a setting.
_PAGES = {
    "models.md": "model",
    "../guides/deployment.md#who-may-call": "host api_key allow_keyless allowed_origins",
    "prefix-cache.md#the-disk": "kv_disk",
    "prefix-cache.md#the-models-own-reply": "idle_prefill",
    "precision.md": "quantize",
    "performance.md#accuracy": "kv_dtype",
    "gpu.md": "device",
    "parallel.md": "tensor_parallel",
    "lora.md": "lora",
    "../guides/several-models.md": "models",
    "../guides/gateway.md#managed-engines": "engine command",
    "speculative-decoding.md": "speculate draft_model",
    "settings.md#sampling-defaults": "defaults",
    "tool-calls.md": "format",
    "prompts.md": "chat_template",
    "images.md": "image_size",
    "images.md#memory": "images",
    "images.md#mmproj-files": "mmproj",
    "images.md#remote-images": "image_hosts",
    "../guides/gateway.md": "upstream upstream_model",
    "fleet.md": "role",
    "websocket.md": "max_sockets",
    "storage.md": "data_dir",
    "batches.md": "batch_expiry_hours",
    "console.md": "console",
}


def _settings():
    pages = {name: page for page, names in _PAGES.items() for name in names.split()}
    for title, names in setting_groups().items():
        yield from (f"## {title}", "", "| Setting | Default | Meaning |", "|---|---|---|")
        for name in names:
            field = Settings.model_fields[name]
            default = shown_default(field.default)
            default = f"`{default.lower() if field.annotation is bool else default}` " * bool(
                default
            )
            meaning = " ".join(field.description.replace("*", r"\*").split())
            meaning = re.sub(r"--[a-z-]+", r"`\g<0>`", meaning) if name != "command" else meaning
            if page := pages.get(name):
                meaning += f" See [{Path(page.partition('#')[0]).stem.replace('-', ' ')}]({page})."
            yield f"| `{name}` | {default}| {meaning} |"
        yield ""


def _foreign_flags():
    yield from ("| llama-server | vLLM | With `tercet serve` |", "|---|---|---|")
    for *theirs, advice in POINTERS:
        cells = (", ".join(f"`{flag}`" for flag in flags.split()) for flags in theirs)
        yield f"| {' | '.join(cells)} | {advice} |"
    yield ""


PARTS = {"reference/settings.md": _settings, "guides/switching.md": _foreign_flags}


def regenerated(name):
    part = "\n".join([_START, "", *PARTS[name](), _END])
    pattern = f"{re.escape(_START)}.*{re.escape(_END)}"
    page, count = re.subn(pattern, lambda _: part, (DOCS / name).read_text(), flags=re.DOTALL)
    assert count == 1, f"{name} has lost the comments around its generated part"
    return page


if __name__ == "__main__":
    for name in PARTS:
        (DOCS / name).write_text(regenerated(name))
