"""How `tercet serve --help` and the manual group the settings."""

from tercet.ops.settings import Settings

_COMMON = (
    *("model", "host", "port", "api_key", "context_length", "kv_memory", "kv_disk"),
    *("quantize", "device", "upstream", "config"),
)
# `Settings` defines each group's settings together, so a group is known by its first.
_TITLES = {
    "api_keys": "Access",
    "served_model_name": "Model names, and several models",
    "lora": "Weights and devices",
    "idle_prefill": "Caches and speculative decoding",
    "format": "Prompts, images and sampling",
    "engine": "Another engine",
    "role": "Prefill and decode on separate replicas",
    "max_running": "Limits",
    "data_dir": "Storage and batches",
    "keep_alive": "Timeouts",
    "log_format": "Logs and the console",
}


def setting_groups() -> dict[str, list[str]]:
    """The names of the settings, by their group's title, with the common ones first."""
    groups = {"Common": list(_COMMON)}
    title = "Common"
    for name in Settings.model_fields:
        if name not in _COMMON:
            title = _TITLES.get(name, title)
            groups.setdefault(title, []).append(name)
    return groups
