"""From the `[models.NAME]` tables to each model's own `Settings`.

A table takes the settings that concern one model. Those that say how to run any model, such as
`quantize`, default to the server's. Those that describe one model, such as `lora`, never do.
"""

import difflib
import hashlib
from collections import Counter
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import PydanticBaseSettingsSource

from tercet.model.errors import StartupError
from tercet.ops.settings import Settings

_SOURCES = {"model", "upstream", "command"}
_OWN = _SOURCES | {
    *("lora", "draft_model", "format", "chat_template", "context_length", "image_size", "mmproj"),
    *("upstream_api", "upstream_api_key", "upstream_model", "upstream_timeout"),
}
_INHERITED = {
    *("engine", "quantize", "dtype", "kv_dtype", "device", "tensor_parallel", "threads"),
    *("kv_memory", "kv_disk", "idle_prefill", "cache_dir", "speculate", "tool_aliases"),
    *("images", "image_hosts", "defaults", "max_running", "max_waiting", "step_timeout"),
    "unload_after",
}
_TABLE_KEYS = _OWN | _INHERITED | {"aliases"}


class ModelSettings(Settings):
    """One table's settings. The TERCET_* variables reach them only by way of the server's."""

    aliases: tuple[str, ...] = ()

    @property
    def kv_disk_dir(self) -> Path:
        """A worker holds its whole folder to its own `kv_disk`, so models can't share one."""
        name = hashlib.sha256(ascii(self.served_model_name).encode()).hexdigest()[:16]
        return super().kv_disk_dir / name

    @classmethod
    def settings_customise_sources(  # type: ignore[override]
        cls, settings_cls: type, init_settings: PydanticBaseSettingsSource, **_: object
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)


def model_settings(settings: Settings) -> dict[str, ModelSettings]:
    """Each model by its name, with the default first. Raises `StartupError` for a bad table."""
    tables = _tables(settings)
    models = {name: _read_table(name, table, settings) for name, table in tables.items()}
    claimed = Counter([*models, *(name for each in models.values() for name in set(each.aliases))])
    for name, count in claimed.items():
        if count > 1:
            raise StartupError(f"models: {name!r} is the name or alias of {count} models.")
    # What a model is called on the hub is an alias too, unless it would be ambiguous.
    sources = Counter(table.get("model") for table in tables.values())
    for name, each in models.items():
        if each.has_model and sources[each.model] == 1 and each.model not in claimed:
            models[name] = each.model_copy(update={"aliases": (*each.aliases, each.model)})
    return models


def check_engine_settings(settings: Settings) -> None:
    """Not in `load_settings`: a client sees the server's variables too, but not its flags."""
    given = [name for name in ("upstream", "command") if getattr(settings, name)]
    given += ["engine"] if settings.engine != "tercet" else []
    if len(given) > 1:
        raise StartupError(f"--{given[0]} and --{given[1]} each name an engine: give only one.")
    stray = sorted(name for name in settings.model_fields_set if name.startswith("upstream_"))
    if stray and not given:
        raise StartupError(f"--{stray[0].replace('_', '-')} needs --upstream.")
    if settings.lora and given:
        raise StartupError("--lora can't adapt an --upstream: give the adapter to that engine.")
    if settings.draft_model and given:
        raise StartupError("--draft-model can't draft for another engine: use that engine's flag.")
    if settings.draft_model and not settings.speculate:
        raise StartupError("--draft-model has no use with --no-speculate: leave one of them out.")
    if settings.mmproj and given:
        raise StartupError(f"--mmproj is for Tercet's own engine, so not for --{given[0]}.")
    if settings.mmproj and not settings.images:
        raise StartupError("--mmproj and --no-images contradict each other: give only one.")


def _tables(settings: Settings) -> dict[str, dict[str, Any]]:
    """The server's own MODEL chooses a table as the default, or is one more model, the default."""
    tables = settings.models
    own = {name: getattr(settings, name) for name in _OWN & settings.model_fields_set}
    name = settings.served_model_name
    if own.keys() & _SOURCES == {"model"} and settings.model in tables:
        tables = {own.pop("model"): {}} | tables
    elif own.keys() & _SOURCES:
        name = name or own.get("model") or own.get("upstream_model") or "default"
        if name in tables:
            raise StartupError(f"models: {name!r} is the name of the server's own model too.")
        return {name: own} | tables
    if stray := sorted(own) or (["served_model_name"] if name else []):
        raise StartupError(f"{stray[0]} describes one model: set it in that model's table.")
    return tables


def _read_table(name: str, table: dict[str, Any], server: Settings) -> ModelSettings:
    if not name.strip() or not name.isprintable():
        raise StartupError(f"models: {name!r} won't do as a model's name.")
    where = f"models.{name}"
    values = {key.replace("-", "_"): value for key, value in table.items()}
    for key in values.keys() - _TABLE_KEYS:
        raise StartupError(f"{where} can't set {key!r}; {_hint(name, key, values[key])}")
    if not values.keys() & _SOURCES:
        raise StartupError(f"{where} needs a model, an upstream or a command.")
    inherited = _INHERITED & server.model_fields_set
    if values.keys() & {"upstream", "command"}:
        inherited -= {"engine"}
    if isinstance(values.get("aliases"), str):
        values["aliases"] = [values["aliases"]]
    values = {key: getattr(server, key) for key in (*inherited, "keep_alive")} | values
    try:
        settings = ModelSettings(**values, served_model_name=name)
        check_engine_settings(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        key, cause = ".".join(map(str, problem["loc"])), problem["msg"]
        raise StartupError(f"{where}.{key}: {cause.removeprefix('Value error, ')}.") from None
    except StartupError as error:
        raise StartupError(f"{where}: {error}") from None
    return settings


def _hint(name: str, key: str, value: object) -> str:
    if key in Settings.model_fields:
        return "it is a setting of the whole server, so put it above the first table."
    if isinstance(value, dict):
        return f'a name with a dot needs quotes, as in [models."{name}.{key}"].'
    close = difflib.get_close_matches(key.lower(), _TABLE_KEYS, n=1)
    return f"did you mean {close[0]}?" if close else "see `tercet serve --help`."
