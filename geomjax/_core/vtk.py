"""VTK's classes, whose modules are imported on first use."""

from importlib import import_module
from typing import Any


def create_vtk_object(module: str, name: str) -> Any:
    return getattr(import_module(f"vtkmodules.vtk{module}"), f"vtk{name}")()
