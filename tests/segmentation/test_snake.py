import numpy as np
import pytest
from numpy.testing import assert_allclose

import geomjax as gj
from geomjax.segmentation import evolve_snake
from geomjax.segmentation.evolution import evolve_field
from tests.helpers.marks import mark_slow
from tests.helpers.regions import build_grid, compute_dice, draw_ellipsoid, measure_radii

GRID = build_grid((64, 64))


def test_circle_shrinks_by_its_curvature():
    """Diffusion of variance v per step gives d(r²)/dt = -v."""
    start = np.float32(measure_radii(GRID) - 25)
    early, late = (evolve_field(start, lambda x: 0 * x, 2.0, 0, count) for count in (20, 170))
    areas = [np.sum(1 - solution.value) / 2 for solution in (early, late)]
    assert_allclose(areas[0] - areas[1], np.pi * 2.0 * 150, rtol=0.05)
    assert not late.converged


@pytest.mark.parametrize("grid", [GRID, mark_slow(build_grid((64, 32, 20), [1, 1, 1.5]))])
def test_snake_splits_around_two_noisy_objects_and_ignores_a_third(grid, rng):
    offset = np.eye(grid.dimension)[0]
    left, right, third = (draw_ellipsoid(grid, 7, x * offset).voxels for x in (-22, -4, 22))
    image = grid.with_voxels(100 * ((left | right | third) + rng.normal(0, 0.3, left.shape)))
    start = draw_ellipsoid(grid, 9 + 11 * offset, -13 * offset)
    field = evolve_snake(image, start).value_or_raise()
    assert compute_dice(field.voxels < 0, left | right) > 0.93


def test_snake_grows_from_a_polygon_by_colour_alone(rng):
    mask = draw_ellipsoid(GRID, [25, 15]).voxels
    colours = np.where(mask[..., None], [1.0, 0, 0], [0, 1.0, 0]) + rng.normal(0, 0.2, (64, 64, 3))
    start = gj.Mesh([[-4, -4], [4, -4], [0, 4]])
    field = evolve_snake(GRID.with_voxels(colours), start).value_or_raise()
    assert compute_dice(field.voxels < 0, mask) > 0.98
    assert not evolve_snake(GRID.with_voxels(colours), start, max_steps=3).converged


def test_snake_reports_that_it_vanished(rng):
    noise = GRID.with_voxels(measure_radii(GRID) < 1)
    solution = evolve_snake(noise, draw_ellipsoid(GRID, 3), smoothing=4)
    assert not solution.converged
    assert np.isnan(solution.residual)


def test_snake_rejects_invalid_input():
    disc = draw_ellipsoid(GRID, 9)
    for arguments, message in [
        ((GRID, disc), "constant"),
        ((disc, GRID), "empty"),
        ((disc, gj.Mesh(np.array([[0, 0], [9, 0], [0, 9]]) + 500)), "same world coordinates"),
    ]:
        with pytest.raises(gj.InputError, match=message):
            evolve_snake(*arguments)
    with pytest.raises(gj.InputError, match="smoothing"):
        evolve_snake(disc, disc, smoothing=0)
