"""Trees of modules as JSON and named arrays. Loading one runs no code of the stored classes."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cache
from importlib import import_module
from typing import Any

import jax
import numpy as np

from geomjax._core.module import Module
from geomjax.errors import InputError
from geomjax.manifolds import Euclidean
from geomjax.mesh import Mesh
from geomjax.models import ShapeModel
from geomjax.registration.transforms import SimilarityTransform
from geomjax.spaces import Representation
from geomjax.stats import TangentPCA

# A file can name only these classes, and the modules and named tuples of these packages.
_CLASSES = Euclidean, Mesh, SimilarityTransform, TangentPCA
_PACKAGES = "geomjax.images", "geomjax.segmentation"

type Record = tuple[dict[str, Any], dict[str, Any]]  # a header and its arrays


def encode_tree(tree: Any, encode_model: Callable[[ShapeModel | Representation], Record]) -> Record:
    """Return the JSON form of `tree`, and the arrays that it names by their paths."""
    arrays: dict[str, Any] = {}

    def encode_node(node: Any, path: str) -> Any:
        if isinstance(node, np.ndarray | np.generic | jax.Array):
            arrays[path] = np.asarray(node)
            return {"device_array" if isinstance(node, jax.Array) else "array": path}
        if node is None or isinstance(node, str | int | float):
            return node
        if isinstance(node, ShapeModel | Representation):
            header, model_arrays = encode_model(node)
            arrays.update({f"{path}.{name}": array for name, array in model_arrays.items()})
            return {"record": header, "path": path}
        if type(node) in (tuple, list):
            items = [encode_node(item, f"{path}.{index}") for index, item in enumerate(node)]
            return items if isinstance(node, list) else {"tuple": items}
        if type(node) is dict:
            return {"dict": {key: encode_node(x, f"{path}.{key}") for key, x in node.items()}}
        if not is_storable(node):
            raise InputError(f"{type(node).__name__} cannot be saved in a model file.")
        names = _list_fields(type(node))
        values = {name: encode_node(getattr(node, name), f"{path}.{name}") for name in names}
        return {"class": type(node).__name__, "fields": values}

    return encode_node(tree, "tree"), arrays


def decode_tree(
    encoded: Any,
    archive: Mapping[str, np.ndarray],
    decode_model: Callable[[dict[str, Any], dict[str, Any]], Any],
) -> Any:
    """Invert `encode_tree`. Arrays keep their precision, as far as JAX allows it."""

    def decode_node(node: Any) -> Any:
        match node:
            case None | str() | int() | float():
                return node
            case list():
                return [*map(decode_node, node)]
            case {"array": path}:
                return archive[path][()]
            case {"device_array": path}:
                return jax.device_put(archive[path])
            case {"record": header, "path": path}:
                names = (name for name in archive if name.startswith(f"{path}."))
                arrays = {name.removeprefix(f"{path}."): archive[name] for name in names}
                with jax.enable_x64(jax.config.jax_enable_x64 and header["precision"] == "float64"):
                    return decode_model(header, arrays)
            case {"tuple": items}:
                return tuple(map(decode_node, items))
            case {"dict": items}:
                return {key: decode_node(item) for key, item in items.items()}
            case {"class": name, "fields": items}:
                return _create_instance(name, {key: decode_node(x) for key, x in items.items()})
        raise ValueError("its header is malformed")

    return decode_node(encoded)


def is_storable(node: Any) -> bool:
    return _list_classes().get(type(node).__name__) is type(node)


def _create_instance(name: str, values: dict[str, Any]) -> Any:
    if not (cls := _list_classes().get(name)) or {*values} != {*_list_fields(cls)}:
        raise ValueError(f"it holds an unknown object, '{name}'")
    if issubclass(cls, tuple):
        return cls(**values)
    instance = object.__new__(cls)  # as JAX unflattens a module
    vars(instance).update(values)
    return instance


def _list_fields(cls: Any) -> list[str]:
    return [*cls._fields] if issubclass(cls, tuple) else [field.name for field in fields(cls)]


@cache
def _list_classes() -> dict[str, Any]:
    modules = [
        import_module(info.name)
        for name in _PACKAGES
        for info in pkgutil.walk_packages(import_module(name).__path__, f"{name}.")
    ]
    classes: list[Any] = [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type)
        and value.__module__ == module.__name__
        and (issubclass(value, Module) or hasattr(value, "_fields"))
    ]
    return {cls.__name__: cls for cls in (*classes, *_CLASSES)}
