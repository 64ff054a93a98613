"""The outputs that `compare` and `regress` share: tests, per-vertex maps and shapes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from geomjax import viz
from geomjax.analysis import VertexMap, vertex_map
from geomjax.analysis.vertex_maps import compute_value_maps
from geomjax.mesh import Mesh
from geomjax.mesh.values import describe_features, reduce_components
from geomjax.models.features import add_features
from geomjax.models.joints.training import articulate_space
from geomjax.pipelines.common.analysis import CohortAnalysis
from geomjax.pipelines.common.fit_options import FitOptions
from geomjax.pipelines.common.run import CommandRun
from geomjax.pipelines.common.shape_files import create_shape_writer
from geomjax.pipelines.common.study import ColumnOptions
from geomjax.pipelines.common.summary import (
    list_incomplete,
    summarise_features,
    summarise_incomplete,
    summarise_poses,
    summarise_repeats,
)
from geomjax.spaces import Representation, ShapeSpace
from geomjax.spaces.features import get_features
from geomjax.stats import Significance
from geomjax.viz.page import Section
from geomjax.viz.style import Figure

TESTING_STAGE = "Testing"

SIGNIFICANCE_LEVEL = 0.05  # the family-wise error rate of a vertex map, or of pairs of groups
LEVEL_TEXT = f"with a family-wise error of {SIGNIFICANCE_LEVEL:.0%}"
_COARSE_P_VALUE = 0.01  # a test whose smallest possible p-value is larger gets a remark
_SIZE_NAME = re.compile(r"(log|ln)?(centroidsize|csize|size|cs)")


def is_size_covariate(name: str) -> bool:
    """Return whether `name` is the centroid size or its logarithm, computed or from a column."""
    return bool(_SIZE_NAME.fullmatch(re.sub(r"[\W_]", "", name.casefold())))


class LocalTests(NamedTuple):
    """The tests at each vertex: of its position, and of each feature."""

    positions: VertexMap
    features: dict[str, VertexMap]

    @classmethod
    def compute(cls, space: Representation, shapes: Any, **options: Any) -> LocalTests:
        """`options` are the covariates and the keywords of `vertex_map`."""
        cohort, names = space.collect(shapes), get_features(space)
        features = compute_value_maps(cohort, names, **options) if names else {}
        return cls(vertex_map(space.shape_space, cohort, **options), features)


class EffectAnalysis(CohortAnalysis):
    """Also writes STEM.csv, STEM_subjects.csv, STEM_vertices.csv and numbered shapes.

    `number_pattern` matches the numbers in the file names of these shapes.
    """

    def __init__(
        self, run: CommandRun, source: Path, columns: ColumnOptions, stem: str, number_pattern: str
    ):
        tables = [f"{stem}.csv", f"{stem}_subjects.csv", f"{stem}_vertices.csv"]
        super().__init__(run, source, columns, stem, tables)
        run.outputs.reserve_matching(rf"{stem}_{number_pattern}\.(vtk|csv)")

    def read_for_test(
        self,
        options: FitOptions,
        exclusions: Mapping[int, str],
        covariate_names: Sequence[str],
        other_columns: Sequence[str | None] = (),
    ) -> FitOptions:
        """`read_study`. If size is a covariate, its unit is checked even in a scale-free space."""
        uses_size = any(map(is_size_covariate, covariate_names))
        return self.read_study(
            options,
            exclusions,
            scale_free_cells=() if uses_size else options.list_scale_free_cells(),
            tested_columns=[*covariate_names, *other_columns],
        )

    def fit_space(self, options: FitOptions) -> Representation:
        """Return the space at its atlas, with any features, and with valid poses for its shapes."""
        [(atlas, near_mean)] = self.fit_atlases({"": options}).values()
        cohort = self.study.cohort
        space: Representation = articulate_space(atlas, cohort)
        if features := options.feature_weights:
            statistics = describe_features(cohort, features)
            space, _ = add_features(
                space.shape_space, cohort, features, statistics, None, near_mean
            )
        self.run.summary |= summarise_poses(space.shape_space) | summarise_features(space)
        self.run.summary |= summarise_incomplete(list_incomplete(space, cohort))
        return space

    def add_tests(self, tests: Mapping[str, Significance]) -> None:
        self.run.add_rows(f"{self.stem}.csv", tabulate_tests(tests))
        summary = self.run.summary
        if (persons := self.study.persons) is not None:
            summary["Persons"] = f"{len(set(persons)):,}, which are the independent units"
        elif self.columns.side and not self.columns.independent_rows:
            summary["Persons"] = "one for each row. If some have several, pass --person"
        summary |= summarise_repeats(self.study)

    def add_subject_results(self, results: Mapping[str, np.ndarray]) -> None:
        self.add_results(f"{self.stem}_subjects.csv", results)

    def add_shape(self, number: str, mesh: Mesh, tests: LocalTests) -> str:
        """Add `mesh` with the p-values of `tests`, and return the file name."""
        values = mesh.values | {"p_value": tests.positions.p_values}
        values |= {f"{name}_p_value": test.p_values for name, test in tests.features.items()}
        mesh = Mesh(mesh.vertices, mesh.faces, values, (), self.study.cohort.landmark_labels)
        name, writer = create_shape_writer(f"{self.stem}_{number}", mesh)
        self.run.add_file(name, writer)
        return name

    def add_vertex_maps(
        self, space: ShapeSpace, tests: LocalTests, effect_names: Sequence[str]
    ) -> None:
        """Add the table and the figures of `tests`, with a name for each of their effects."""
        mean = space.to_mesh(space.pose_shapes(jax.device_put(space.reference.vertices)))
        noun, first_number = ("vertex", 0) if len(mean.faces) else ("landmark", 1)
        table = {noun: np.arange(len(mean.vertices)) + first_number}
        for name, displacements in zip(effect_names, tests.positions.effects, strict=True):
            components = zip("xyz", displacements.T, strict=False)
            table |= {f"{name}_d{axis}": component for axis, component in components}
        table |= _tabulate_statistics("", tests.positions)
        extent, figure = _plot_significance(mean, tests.positions)
        self.run.summary["Where"] = f"at {extent} after alignment, {LEVEL_TEXT}"
        text = (
            f"The effect is significant at {extent}, after correction for multiple testing. The "
            "others are not coloured. The alignment is global, so it can spread a local change "
            "over the rest of the shape."
        )
        self.run.sections.append(Section("Where", text, {"": figure}))

        for feature, test in tests.features.items():
            extent, figure = _plot_significance(mean, test)
            figures = {"Significance": figure}
            for name, changes in zip(effect_names, test.effects, strict=True):
                suffixes = (
                    [""] if changes.shape[1] == 1 else [f"_{i}" for i in range(changes.shape[1])]
                )
                columns = zip(suffixes, changes.T, strict=True)
                table |= {f"{feature}_{name}{suffix}": column for suffix, column in columns}
                values = reduce_components(changes[:, 0] if len(suffixes) == 1 else changes)
                figures[f"Effect: {name}"] = viz.shape(mean, values, feature)
            table |= _tabulate_statistics(f"{feature}_", test)
            self.run.summary[f"Where in {feature}"] = f"at {extent}, {LEVEL_TEXT}"
            text = (
                f"The effect on these values is significant at {extent}, after correction over "
                "all vertices of all features."
            )
            self.run.sections.append(Section(f"Where in {feature}", text, figures))
        self.run.add_table(f"{self.stem}_vertices.csv", table)


def tabulate_tests(tests: Mapping[str, Significance]) -> list[dict[str, object]]:
    return [
        {
            "test": name,
            "f": test.statistic,
            "p_value": test.p_value,
            "explained": test.explained,
            "df_effect": test.degrees[0],
            "df_residual": test.degrees[1],
            "p_parametric": "" if np.isnan(test.p_parametric) else test.p_parametric,
        }
        for name, test in tests.items()
    ]


def _tabulate_statistics(prefix: str, test: VertexMap) -> dict[str, np.ndarray]:
    columns = {"pillai": test.statistics, "p_value": test.p_values}
    return {
        prefix + name: x for name, x in (columns | {"p_uncorrected": test.p_uncorrected}).items()
    }


def _plot_significance(mean: Mesh, test: VertexMap) -> tuple[str, Figure]:
    """Return the number of significant vertices as text, and their figure."""
    is_significant, tested_count = (
        test.p_values <= SIGNIFICANCE_LEVEL,
        np.isfinite(test.p_values).sum(),
    )
    plural = "vertices" if len(mean.faces) else "landmarks"
    log_p_values = np.where(is_significant, -np.log10(test.p_values), 0)
    figure = viz.shape(mean, log_p_values, "−log₁₀ p")
    figure.update_layout(coloraxis={"cmin": 0, "cmax": max(log_p_values.max(), 2)})
    return f"{is_significant.sum():,} of {tested_count:,} {plural}", figure


def describe_test(test: Significance, permutations: int) -> str:
    text = f"F = {test.statistic:.3g}, p = {test.p_value:.2g} from {permutations:,} permutations"
    if test.p_least > _COARSE_P_VALUE:
        text += f" (so few are distinct that p cannot be below {test.p_least:.2g})"
    return text
