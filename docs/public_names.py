"""Griffe extension that resolves geomjax's public names for the API reference."""

import importlib
import inspect

import griffe


class PublicNames(griffe.Extension):
    """Point each public name at the definition that Python finds at run time.

    Static analysis misses `ShapeScores`, which is imported lazily, and confuses a function
    with a module of the same name.
    """

    def on_package(self, *, pkg, **kwargs):
        if pkg.name != "geomjax":
            return
        package = importlib.import_module(pkg.name)
        for name in [*package.__all__, "ShapeScores"]:
            value = inspect.unwrap(getattr(package, name))
            if inspect.isclass(value) or inspect.isfunction(value):
                pkg.set_member(name, griffe.Alias(name, f"{value.__module__}.{value.__name__}"))
