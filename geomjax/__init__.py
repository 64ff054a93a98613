"""Statistical shape analysis in JAX: Riemannian shape models and geodesic B-scores."""

import importlib.util
import typing

__version__ = "0.1.0"

# The public names are imported on first use, so that the command line is parsed without JAX.
if typing.TYPE_CHECKING:
    from geomjax._api import *  # noqa: F403
    from geomjax.analysis.transformer import ShapeScores as ShapeScores
else:

    def __getattr__(name: str) -> typing.Any:
        if name == "ShapeScores":  # not in `__all__`: it needs scikit-learn, which may be absent
            return importlib.import_module("geomjax.analysis.transformer").ShapeScores
        if name == "__all__" or (name.isidentifier() and not name.startswith("_")):
            if importlib.util.find_spec(f"geomjax.{name}"):
                return importlib.import_module(f"geomjax.{name}")
            _import_public_names()
        if name not in globals():
            raise AttributeError(f"module 'geomjax' has no attribute '{name}'")
        return globals()[name]

    def __dir__() -> list[str]:
        _import_public_names()
        return [*globals()]

    def _import_public_names() -> None:
        api = importlib.import_module("geomjax._api")
        for name in "__all__", *api.__all__:
            globals().setdefault(name, getattr(api, name))
