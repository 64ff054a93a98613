"""`geomjax flatten`: write a surface's planar parametrisation and a picture of it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jax
import numpy as np

from geomjax._core.dtypes import cast
from geomjax.errors import InputError
from geomjax.io import read_mesh, write_mesh
from geomjax.io.formats.registry import get_format_by_extension, list_extensions
from geomjax.io.meshes import split_shape_number
from geomjax.io.tables import read_numbers
from geomjax.mesh import Mesh
from geomjax.mesh.operators.distortion import Distortion
from geomjax.mesh.topology import describe_size
from geomjax.pipelines.common.run import CommandResult, CommandRun, Summary
from geomjax.spaces.flattening import Chart
from geomjax.viz.flat_map import PICTURE_FORMATS, plot_flat_map

_MAX_VALUE_PANELS = 11  # with the panel of the strain, four rows of three


def run_flatten(
    run: CommandRun, source: Path, picture: Path | None, requested_values: Sequence[str]
) -> CommandResult:
    """Flatten a mesh with all its values. `requested_values` names those to draw, or tables."""
    path = run.output_path
    picture = picture or path.parent / f"{path.stem}.png"
    inputs = [split_shape_number(source)[0], *map(Path, requested_values)]
    run.open_outputs(path.stem, inputs=inputs, is_file=True)
    picture_name = run.outputs.get_name(picture)
    run.outputs.reserve(path.name, picture_name)
    if picture_name == path.name:
        raise InputError(f"--out and --picture are both {path}. End --out in a mesh's extension.")
    if picture.suffix.lower() not in PICTURE_FORMATS:
        raise InputError(f"{picture} must end in one of {', '.join(PICTURE_FORMATS)}.")
    mesh = read_mesh(source)
    values, drawn_names = _collect_values(source, mesh, requested_values)
    file_format = get_format_by_extension(path)
    if values and not (file_format and file_format.supports("values")):
        raise InputError(
            f"{path} could not hold the values {', '.join(values)}. Use "
            f"{list_extensions('values')}."
        )

    with jax.enable_x64(True):
        try:
            chart = Chart(mesh)
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
        points, distortion = np.asarray(chart.flat), chart.distortion(mesh, chart.flat)
    distortion = cast(distortion, np.float32)
    drawn_values = {name: values[name] for name in drawn_names}
    flat_mesh = Mesh(np.pad(points, [(0, 0), (0, 1)]), mesh.faces, values)
    run.add_file(path.name, partial(write_mesh, mesh=flat_mesh))
    run.add_file(picture_name, plot_flat_map(points, mesh.faces, drawn_values, distortion).savefig)
    run.summary = _summarise_distortion(flat_mesh, distortion)
    if values:
        names = ", ".join(flat_mesh.values)
        run.summary["Values"] = f"{names}; drawn: {', '.join(drawn_names) or 'none'}"
    return run.commit({"values": [*requested_values]}, inputs={"source": str(source)})


def _collect_values(
    source: Path, mesh: Mesh, requested: Sequence[str]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return all values by name, and the names to draw."""
    values, drawn_names = dict(mesh.values), []
    for name in requested:
        if name in mesh.values:
            drawn_names.append(name)
            continue
        if not Path(name).is_file():
            known = ", ".join(mesh.values) or "none"
            raise InputError(f"'{name}' is neither a file nor one of {source}'s values: {known}.")
        for column, numbers in read_numbers(name).items():
            if len(numbers) != len(mesh.vertices):
                raise InputError(
                    f"{name} has {len(numbers)} rows of numbers, but {source} has "
                    f"{len(mesh.vertices)} vertices."
                )
            if column in values:
                raise InputError(f"{name}: there are values named '{column}' already. Rename it.")
            values[column] = numbers
            drawn_names.append(column)
    if not requested:
        scalar_names = (name for name, array in values.items() if array.ndim == 1)
        drawn_names = [name for name in scalar_names if name not in ("nx", "ny", "nz")]
    return values, drawn_names[:_MAX_VALUE_PANELS]


def _summarise_distortion(mesh: Mesh, distortion: Distortion) -> Summary:
    stretches, ratios = np.asarray(distortion.stretches), np.abs(np.asarray(distortion.area_ratios))
    max_strain, folded_count = np.max(distortion.strains), np.sum(distortion.folded)
    return {
        "Surface": describe_size(len(mesh.vertices), mesh.faces),
        "Strain": f"{distortion.mean_strain:.1%} root mean square, {max_strain:.1%} at most",
        "Lengths": f"scaled by {np.abs(stretches).min():.3f} to {stretches.max():.3f}",
        "Areas": f"scaled by {ratios.min():.3f} to {ratios.max():.3f}",
        "Folded": f"{folded_count} triangles, {distortion.folded_share:.2%} of the area",
    }
