"""The `tercet serve` command, whose flags are the settings."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_origin

from cyclopts import Group, Parameter
from pydantic import ByteSize

from tercet.ops.setting_groups import setting_groups
from tercet.ops.settings import Settings, load_settings


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one flag for each setting. Values stay text: `Settings` checks them."""
    parameters: list[inspect.Parameter] = []
    for number, (title, names) in enumerate(setting_groups().items()):
        group = Group(title, sort_key=number)
        parameters += [_flag(name, group) for name in names]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _flag(name: str, group: Group) -> inspect.Parameter:
    field = Settings.model_fields[name]
    is_plain = field.annotation is bool or get_origin(field.annotation) is Literal
    shown = shown_default(field.default)
    details = Parameter(
        help=field.description,
        show_default=bool(shown),
        metavar=None if is_plain else "VALUE",
        group=group,
    )
    kind = inspect.Parameter.POSITIONAL_ONLY if name == "model" else inspect.Parameter.KEYWORD_ONLY
    annotation = Annotated[field.annotation if is_plain else str | None, details]  # type: ignore[valid-type]
    default = field.default if is_plain else shown or None
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def shown_default(default: object) -> str:
    """As a user would write it. It is empty where the setting's description gives the default."""
    if not isinstance(default, str | int | float):
        return ""
    if isinstance(default, ByteSize) and default:
        return default.human_readable().replace(".0", "")
    return f"{default:g}" if isinstance(default, float) else str(default)


@_with_settings
def serve(model: str | None = None, /, **flags: Any) -> None:
    from tercet.ops.startup import run_server

    run_server(load_settings(**flags, **({} if model is None else {"model": model})))
