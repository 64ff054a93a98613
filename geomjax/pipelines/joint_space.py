"""`geomjax joint-space`: maps of the joint space's width and congruence, and their means."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from geomjax import viz
from geomjax.analysis.joint_space import JointLayout, JointSpace, generate_joint_spaces
from geomjax.errors import BadSubjects
from geomjax.events import ProgressEvent, emit_event
from geomjax.io import write_mesh
from geomjax.io.cohort.reader import parse_sides
from geomjax.linalg.procrustes import fit_rotation_on_host
from geomjax.mesh import Mesh
from geomjax.mesh.processing.surface import Surface
from geomjax.pipelines.common.provenance import compute_shape_digests
from geomjax.pipelines.common.run import CommandResult, CommandRun
from geomjax.pipelines.common.study import READING_STAGE, ColumnOptions, read_study
from geomjax.pipelines.common.subject_meshes import SubjectMeshes
from geomjax.pipelines.common.summary import list_names, summarise_cohort, summarise_omitted
from geomjax.viz.page import Section
from geomjax.viz.style import Figure

_MEASURING_STAGE = "Measuring"
_MEASURING_WORK = 20  # progress items per subject, where reading it is 1
_TABLE_FILE, _PAGE_FILE, _MEAN_FILE = "subjects.csv", "joint-space.html", "mean_joint_space.vtk"
_MIN_ARTICULAR_FRACTION = 0.5  # of the subjects, for a vertex to have a mean
_MAX_DRAWN_STRUCTURES = 4


class _MeanJoint:
    """Running sums for the mean shape of each structure, their mean relative pose, and the maps."""

    def __init__(self, reference: Mesh, layout: JointLayout):
        self._reference, self._members = reference, layout.members
        self._target = np.asarray(reference.vertices, float)
        self._whole_sum, self._structure_sums = np.zeros((2, *self._target.shape))
        self._map_sums, self._subject_count = np.zeros((3, len(self._target))), 0

    def add(self, vertices: np.ndarray, maps: JointSpace) -> None:
        self._whole_sum += _align_rigidly(vertices, self._target)
        for indices in self._members:
            self._structure_sums[indices] += _align_rigidly(
                vertices[indices], self._target[indices]
            )
        self._map_sums += np.nan_to_num([maps.width, maps.congruence, maps.facing >= 0])
        self._subject_count += 1

    def build_mesh(self) -> Mesh:
        """Averaging whole joints would shrink the structures, so that only gives their poses."""
        vertices = self._whole_sum / self._subject_count
        for indices in self._members:
            shape = self._structure_sums[indices] / self._subject_count
            vertices[indices] = _align_rigidly(shape, vertices[indices])
        fractions = self._map_sums[2] / self._subject_count
        counts = np.where(fractions >= _MIN_ARTICULAR_FRACTION, self._map_sums[2], np.nan)
        width, congruence = self._map_sums[:2] / counts
        values = {"width": width, "congruence": congruence, "articular_fraction": fractions}
        return Mesh(vertices, self._reference.faces, values, self._reference.structures)


def run_joint_space(
    run: CommandRun, source: Path, columns: ColumnOptions, skip_bad: bool
) -> CommandResult:
    """Write each subject with its maps, a table of them that `fit` accepts, and the mean."""
    subjects = run.list_subjects(source)
    run.open_outputs("joint-space", [_TABLE_FILE, _PAGE_FILE, _MEAN_FILE])
    run.progress.plan_stages(
        {READING_STAGE: len(subjects), _MEASURING_STAGE: _MEASURING_WORK * len(subjects)}
    )
    with run.progress.track_stage(READING_STAGE):
        [study] = read_study(subjects, columns, None)
    if study.errors and not skip_bad:
        raise BadSubjects(study.errors)
    reference, rows = study.cohort[0], study.rows.tolist()
    layout, structures = JointLayout(reference), list(subjects.file_columns)
    meshes = SubjectMeshes(run, reference, parse_sides(subjects, columns.side)[0])
    mean, summaries = _MeanJoint(reference, layout), []
    with run.progress.track_stage(_MEASURING_STAGE):
        for row, (mesh, maps) in zip(rows, generate_joint_spaces(study.cohort), strict=True):
            vertices = np.asarray(mesh.vertices, float)
            meshes.add(row, vertices, {"width": maps.width, "congruence": maps.congruence})
            mean.add(vertices, maps)
            summaries.append(_summarise_subject(layout, structures, vertices, maps))
            emit_event(ProgressEvent(_MEASURING_WORK))

    results = {name: np.array([x[name] for x in summaries], np.float32) for name in summaries[0]}
    files = {f"file{name and f'_{name}'}": meshes.add_files(name, ".vtk") for name in structures}
    is_apart = np.isnan(results["width_min"])
    warnings = dict.fromkeys(study.rows[is_apart].tolist(), "No two structures face each other.")
    run.add_results(_TABLE_FILE, files | results, study.errors, warnings)
    mean_mesh = mean.build_mesh()
    run.add_file(_MEAN_FILE, partial(write_mesh, mesh=mean_mesh))

    names = np.array([subjects.names[row] for row in rows])
    run.summary = summarise_cohort(len(rows), reference) | summarise_omitted(subjects, study.errors)
    if not is_apart.all():
        _describe_results(run, names[~is_apart], {key: x[~is_apart] for key, x in results.items()})
        _draw_mean(run, mean_mesh, layout)
    for label, mask in ("No joint", is_apart), ("Overlapping", results["width_min"] < 0):
        run.summary |= {label: list_names(names[mask].tolist())} if mask.any() else {}
    run.record_inputs(study.errors, compute_shape_digests(study.cohort))
    run.add_page(_PAGE_FILE, "Joint space")
    return run.commit(asdict(columns), study.errors).group_paths(run.output_path)


def _align_rigidly(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    centred, centroid = points - points.mean(axis=0), targets.mean(axis=0)
    return centred @ fit_rotation_on_host(centred, targets - centroid).T + centroid


def _summarise_subject(
    layout: JointLayout, structures: list[str], vertices: np.ndarray, maps: JointSpace
) -> dict[str, float]:
    """Summarise all articular vertices, and those of each named structure. Means are by area."""
    areas = np.zeros(len(vertices))
    for indices, faces in zip(layout.members, layout.faces, strict=True):
        surface = Surface(vertices[indices], faces)
        areas[indices] = surface.incidence @ surface.areas / 3
    regions = {"": np.arange(len(vertices))}
    if len(structures) > 1:
        regions |= {f"_{name}": x for name, x in zip(structures, layout.members, strict=True)}
    summary: dict[str, float] = {}
    for suffix, indices in regions.items():
        indices = indices[maps.facing[indices] >= 0]
        area = areas[indices].sum()
        weights = areas[indices] / (area or 1)
        summary[f"articular_area{suffix}"] = area
        summary[f"width_min{suffix}"] = maps.width[indices].min() if area else np.nan
        for name, values in ("width", maps.width), ("congruence", maps.congruence):
            summary[f"{name}_mean{suffix}"] = weights @ values[indices] if area else np.nan
    return summary


def _describe_results(run: CommandRun, names: np.ndarray, results: dict[str, np.ndarray]) -> None:
    labels = {"Narrowest": "width_min", "Mean width": "width_mean", "Congruence": "congruence_mean"}
    for label, column in labels.items():
        low, median, high = np.quantile(results[column], [0, 0.5, 1])
        run.summary[label] = f"from {low:.3g} to {high:.3g}, median {median:.3g}"
    points = np.column_stack([results["width_mean"], results["congruence_mean"]])
    scatter = viz.scatter(points, names, None, ("mean width", "mean congruence index"))
    text = (
        "Widths are in the unit of the files. The congruence index is in its inverse, and is 0 for "
        "surfaces of matching curvature."
    )
    figures = {"Each subject": scatter.update_yaxes(scaleanchor=None)}
    run.sections.append(Section("Subjects", text, figures))


def _draw_mean(run: CommandRun, mean: Mesh, layout: JointLayout) -> None:
    """Draw each articular surface alone, because the facing structure would hide it."""
    names = [name for name, _ in mean.structures]
    names = names or [f"component {index + 1}" for index in range(len(layout.members))]
    figures: dict[str, Figure] = {}
    for name, members, faces in zip(names, layout.members, layout.faces, strict=True):
        triangles = members[faces][np.isfinite(mean.values["width"][members[faces]]).all(axis=1)]
        if len(triangles) and len(figures) < 2 * _MAX_DRAWN_STRUCTURES:
            indices, inverse = np.unique(triangles, return_inverse=True)
            patch = Mesh(mean.vertices[indices], inverse.reshape(-1, 3))
            for key in "width", "congruence":
                figures[f"{name}: {key}"] = viz.shape(patch, mean.values[key][indices], key)
    text = "The vertices that are articular in at least half of the subjects."
    run.sections.append(Section("The mean maps", text, figures))
