"""The shape model as a step of a scikit-learn pipeline."""

import pickle
from collections.abc import Collection
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from geomjax.errors import BadSubjects
from geomjax.mesh import Cohort, Mesh
from geomjax.models import fit_model
from geomjax.models.training import collect_shapes, explain_failures
from geomjax.spaces import ShapeSpace
from geomjax.spaces.base import require_shape_space
from geomjax.spaces.registry import describe_metric_parameters


class ShapeScores(TransformerMixin, BaseEstimator):
    """A scikit-learn transformer from shapes to mode scores, fitted on training shapes only.

    Shapes are (N, V, 3) or (N, 3 V) arrays, a `Cohort`, or a list of meshes.

    Args:
        space: The shape space. Its reference initialises the atlas.
        n_modes: The number of modes, as in `fit_model`.
        atlas: Whether to move the reference to the mean, as in `fit_model`.
        omega: The ω of DCM or FCM, in place of the space's. This allows a grid search.
        tau: The τ of GLM, in place of the space's.
        nu: The ν of GLM, in place of the space's.
        kappa: The κ of GLM, in place of the space's.
        allow: The input checks to disable, as in `fit_model`.

    Attributes:
        model_: The fitted `ShapeModel`.

    Examples:
        >>> cohort = gj.datasets.femur_cohort(12, 150)
        >>> space = gj.PointDistribution(cohort[0])
        >>> gj.ShapeScores(space, 3).fit_transform(cohort.vertices).shape
        (12, 3)
    """

    allow: Collection[str] = ()
    _inherits_x64 = False

    def __init__(
        self,
        space: ShapeSpace,
        n_modes: int | None = None,
        *,
        atlas: bool = True,
        omega: float | None = None,
        tau: float | None = None,
        nu: float | None = None,
        kappa: float | None = None,
        allow: Collection[str] = (),
    ):
        self.space, self.n_modes, self.atlas, self.allow = space, n_modes, atlas, allow
        self.omega, self.tau, self.nu, self.kappa = omega, tau, nu, kappa

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model to the shapes `X`, with optional (N,) `sample_weight`. `y` is ignored."""
        values = {name: getattr(self, name, None) for name in describe_metric_parameters()}
        metric = {name: value for name, value in values.items() if value is not None}
        with jax.enable_x64(self._is_x64()):
            space = require_shape_space(self.space).with_metric(**metric)
            cohort = self._collect_cohort(X)
            self.model_ = fit_model(
                space, cohort, self.n_modes, self.atlas, weights=sample_weight, allow=self.allow
            )
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return the (N, K) scores of the shapes `X`, or raise `BadSubjects` for invalid ones."""
        check_is_fitted(self)
        with jax.enable_x64(self._is_x64()):
            cohort, model = self._collect_cohort(X), self.model_
            scores = np.array(model.scores(cohort, allow=self.allow))
            if errors := explain_failures(model.space, cohort, scores, [model.pca.mean]):
                raise BadSubjects(errors)
        return scores

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Return the (N, V, 3) vertices for the (N, K) scores `X`."""
        check_is_fitted(self)
        with jax.enable_x64(self._is_x64()):
            return np.array(self.model_.shape(np.asarray(X)))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        check_is_fitted(self)
        return np.array([f"pc{k + 1}" for k in range(len(self.model_.variances))], object)

    def __sklearn_clone__(self) -> Self:
        copy = super().__sklearn_clone__()
        copy._inherits_x64 = self._is_x64()
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_estimator, (type(self), self._is_x64(), pickle.dumps(self.__getstate__()))

    def _is_x64(self) -> bool:
        """Whether float64 is enabled, here or in the process that created this estimator."""
        return self._inherits_x64 or jax.config.jax_enable_x64

    def _collect_cohort(self, X: Any) -> Cohort:
        if isinstance(X, list) and X and isinstance(X[0], Mesh):  # how scikit-learn splits a cohort
            X = np.stack([self.space.prepare(mesh) for mesh in X])
        if not isinstance(X, Cohort):
            X = np.asarray(X)
            if X.shape[1:] == (self.space.centred.size,):
                X = X.reshape(len(X), *self.space.centred.shape)
        return collect_shapes(self.space, X)


def _restore_estimator(
    estimator_type: type[ShapeScores], is_x64: bool, state: bytes
) -> ShapeScores:
    """Unpickle in the original precision. JAX would narrow the arrays in a joblib worker."""
    estimator = estimator_type.__new__(estimator_type)
    with jax.enable_x64(is_x64):
        estimator.__setstate__(pickle.loads(state) | {"_inherits_x64": is_x64})
    return estimator
