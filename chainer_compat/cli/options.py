"""The flags that `run` and `setup` share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from chainer_compat.legacy.options import OPTIONS, Option


def add_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add a flag for each option to `command`, which receives them in `**options`.

    The value of a flag that is not given is None.
    """
    signature = inspect.signature(command)
    declared = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    shared = [_make_parameter(option) for option in OPTIONS]
    vars(command)["__signature__"] = signature.replace(parameters=[*declared, *shared])
    return command


def _make_parameter(option: Option[Any]) -> inspect.Parameter:
    value_type: Any = bool if option.is_switch else list[str] if option.is_repeatable else str
    flag = f"{option.flag}/--no-{option.flag[2:]}" if option.is_switch else option.flag
    metadata = typer.Option(flag, help=option.help, metavar=option.metavar, show_default=False)
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[value_type | None, metadata],
    )
