"""`geomjax regress`: fit and test the trend of shape with covariates."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from geomjax import viz
from geomjax._core.dtypes import matmul
from geomjax.batching import map_items
from geomjax.errors import InputError
from geomjax.manifolds import Point
from geomjax.models.sequences import decode_sequence
from geomjax.models.training import encode_for_fit
from geomjax.pipelines.common.covariates import Covariates, describe_terms, stack_terms
from geomjax.pipelines.common.effect_analysis import (
    TESTING_STAGE,
    EffectAnalysis,
    LocalTests,
    describe_test,
    is_size_covariate,
)
from geomjax.pipelines.common.fit_options import FitOptions
from geomjax.pipelines.common.fit_report import plot_sequence
from geomjax.pipelines.common.run import CommandResult, CommandRun
from geomjax.pipelines.common.study import ColumnOptions
from geomjax.stats import Regression, geodesic_regression, regression_test
from geomjax.viz.page import Section

_MAX_TREND_SHAPES = 5  # written for each column, evenly spaced over its range
# Estimates for the progress display: passes over the cohort for the fit, and for each test.
_FIT_PASSES, _TEST_PASSES = 15, 5


def run_regress(
    run: CommandRun,
    source: Path,
    columns: ColumnOptions,
    options: FitOptions,
    *,
    on: Sequence[str],
    adjust: Sequence[str],
    permutations: int,
    seed: int,
) -> CommandResult:
    """Test the covariates `on`, each and jointly, with the covariates `adjust` as nuisance."""
    number_pattern = rf"\d+_[0-{_MAX_TREND_SHAPES - 1}]"
    analysis = EffectAnalysis(run, source, columns, "regression", number_pattern)
    covariates = Covariates(analysis.subjects, [*on, *adjust])
    if size_name := next(filter(is_size_covariate, on), None):
        if options.scale == "keep" or options.space == "size-and-shape":
            raise InputError(
                f"--on {size_name} would regress size on itself in a space that keeps size. Use "
                "--scale remove, or --space kendall for landmarks."
            )
        options = replace(options, scale="remove")
    options = analysis.read_for_test(options, covariates.exclusions, [*on, *adjust])

    with jax.enable_x64(options.float64):
        space = analysis.fit_space(options)
        study, manifold = analysis.study, space.manifold
        terms = covariates.build_terms(study.rows, study.cohort)

        def build_test_options(names: Sequence[str]) -> dict[str, Any]:
            """Return the arguments that test the covariates `names`, given all others."""
            return {
                "covariates": stack_terms([terms[name] for name in names]),
                "nuisance": stack_terms([terms[name] for name in terms if name not in names]),
                "persons": study.persons,
                "permutations": permutations,
                "seed": seed,
            }

        hypotheses = {name: [name] for name in on} | {" and ".join(on): [*on]}
        pass_count = _FIT_PASSES + _TEST_PASSES * len(hypotheses)
        run.progress.plan_stages({TESTING_STAGE: pass_count * len(study.cohort)})
        design = np.hstack([term.values for term in terms.values()])
        with run.progress.track_stage(TESTING_STAGE), encode_for_fit(space, study.cohort) as points:
            tests = {
                label: regression_test(manifold, points, **build_test_options(names))
                for label, names in hypotheses.items()
            }
            fit = geodesic_regression(manifold, points, design).value_or_raise(
                "The regression", "The shapes may lie too far from any geodesic in this space."
            )
            scores = np.asarray(map_items(_project_on_velocities, fit, points))
            local_tests = LocalTests.compute(space, study.cohort, **build_test_options(on))

        effect_names = [effect for name in on for effect in terms[name].names]
        for index, name in enumerate(effect_names):
            values, velocity = design[:, index], fit.velocities[index]
            shape_count = min(len(set(values)), _MAX_TREND_SHAPES)
            positions = np.linspace(values.min(), values.max(), shape_count)
            trend = decode_sequence(space, fit.point, velocity, positions - values.mean(), name)
            files = [
                analysis.add_shape(f"{index + 1}_{step}", mesh, local_tests)
                for step, mesh in enumerate(trend.meshes())
            ]
            figures = {
                **plot_sequence(trend._replace(positions=positions), "The trend"),
                "The subjects": viz.trend(values, scores[:, index], study.cohort.names, name),
            }
            text = (
                f"{files[0]} to {files[-1]} are these shapes, with the other covariates at their "
                "means. Colour is the distance from the shape at the mean. The direction is fitted "
                "to these subjects, so their scores rise even without a true trend: judge by p."
            )
            run.sections.append(Section(name, text, figures))

    if size_name:
        run.summary["Scale"] = "removed from the shapes, because size is a tested covariate"
    run.summary["Covariates"] = describe_terms(terms)
    run.summary["R²"] = f"{float(fit.r_squared):.3f} in {space.name.upper()}, with all covariates"
    for label, test in tests.items():
        is_adjusted = len(terms) > len(hypotheses[label])
        total = "the variance that the others do not explain" if is_adjusted else "the variance"
        description = describe_test(test, permutations)
        run.summary[f"Test of {label}"] = f"{description}; {test.explained:.1%} of {total}"
    analysis.add_tests(tests)
    analysis.add_subject_results({f"score_{n}": scores[:, i] for i, n in enumerate(effect_names)})
    with jax.enable_x64(options.float64):
        analysis.add_vertex_maps(space.shape_space, local_tests, effect_names)
    return analysis.commit("Regression", on=on, adjust=adjust, permutations=permutations, seed=seed)


def _project_on_velocities(fit: Regression, point: Point) -> Array:
    directions = fit.velocities / jnp.linalg.norm(fit.velocities, axis=1, keepdims=True)
    return matmul(directions, fit.manifold.log(fit.point, point))
