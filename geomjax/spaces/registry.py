"""The representations that model files and the command line can name."""

from typing import Any

from geomjax._core.options import describe_parameters
from geomjax.errors import InputError

SPACES: dict[str, Any] = {}  # subclasses of Representation, by name


def register_space(space_type: Any) -> None:
    """Add a subclass of `Representation`. Defining the same class again replaces it."""
    name, existing = space_type.name, SPACES.get(space_type.name)
    if existing and _get_path(existing) != _get_path(space_type):
        raise InputError(
            f"{space_type.__name__}.name must be unique, but {name!r} belongs to "
            f"{_get_path(existing)}."
        )
    SPACES[name] = space_type


def get_space_type(name: str) -> Any:
    """Return the class that is registered as `name`."""
    if name not in SPACES:
        raise InputError(
            f"No representation named {name!r} is registered. Import the module that defines it "
            f"first. The registered names are {', '.join(SPACES)}."
        )
    return SPACES[name]


def describe_metric_parameters() -> dict[str, str]:
    """Return a description of each metric parameter that a registered space declares."""
    return describe_parameters(SPACES)


def _get_path(space_type: type) -> str:
    return f"{space_type.__module__}.{space_type.__qualname__}"
