import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

import geomjax as gj
from geomjax.images import compute_signed_distance, extract_zero_level
from geomjax.spaces import LevelSet
from tests.helpers.regions import (
    build_grid,
    build_planar_rotation,
    draw_ellipsoid,
    move_image,
)

GRID = build_grid((44, 44))


@pytest.fixture(scope="module")
def plates():
    """Ellipses in random poses. Every second one is diseased, and has a hole."""
    rng, is_diseased, masks = np.random.default_rng(0), np.arange(12) % 2 == 1, []
    for has_hole in is_diseased:
        mask = draw_ellipsoid(GRID, rng.normal([18, 12], 0.7)).voxels
        mask &= ~draw_ellipsoid(GRID, rng.uniform(4, 6) if has_hole else 0.1).voxels
        rotation = build_planar_rotation(rng.uniform(0, 7))
        masks.append(move_image(GRID.with_voxels(mask), rotation, rng.normal(0, 100, 2)))
    space = LevelSet(masks)
    return space, masks, space.prepare(masks), is_diseased


def test_distance_between_discs_is_the_difference_of_their_radii():
    discs = [draw_ellipsoid(GRID, radius) for radius in (12, 15)]
    space = LevelSet(discs, pose="keep")
    assert_allclose(space.manifold.dist(*space.encode(discs)), 3, atol=0.2)  # pixelation
    space = LevelSet(discs, scale="remove")
    assert space.manifold.dist(*space.encode(discs)) < 0.3


def test_model_reconstructs_each_topology_and_round_trips(plates, tmp_path):
    space, masks, maps, is_diseased = plates
    model = gj.fit_model(space, masks)
    expected = np.linalg.svdvals((maps - maps.mean(axis=0)).reshape(12, -1)) ** 2 / maps.size
    assert_allclose(model.variances, expected[:11], rtol=1e-3)
    scores = model.scores(maps)
    assert [len(model.to_mesh(x).structures) == 2 for x in scores] == is_diseased.tolist()

    bscore = gj.fit_bscore(space, maps, is_diseased)
    values = np.asarray(jax.jit(bscore.score)(maps))
    assert values[is_diseased].min() > values[~is_diseased].max() + 3
    for fitted in model, bscore:
        gj.save(tmp_path / f"{type(fitted).__name__}.npz", fitted)
    assert_allclose(gj.load(tmp_path / "ShapeModel.npz").scores(masks[3]), scores[3], atol=1e-5)
    assert_allclose(gj.load(tmp_path / "BScore.npz").score(masks[3]), values[3], rtol=1e-5)

    sequence = gj.disease_sequence(bscore, [0, values[is_diseased].mean(), 1e4])
    assert [len(mesh.structures) for mesh in sequence.meshes()[:2]] == [0, 2]
    assert_allclose(sequence.meshes()[1].values["distance"].max(), 12 - 1.5, atol=4)
    assert len(gj.viz.sequence(sequence).frames) == 3


def test_maps_do_not_depend_on_the_unit_of_length(plates):
    _, masks, maps, _ = plates
    scaled = [move_image(mask, np.eye(2), 0, 1e-3) for mask in masks]
    assert np.abs(1e3 * LevelSet(scaled).prepare(scaled[:2]) - maps[:2]).mean() < 0.01


@pytest.mark.slow
def test_surfaces_in_any_pose_give_the_same_point():
    masks = gj.datasets.generate_phantoms(4, dimension=3).label_images
    meshes = [extract_zero_level(compute_signed_distance(mask)) for mask in masks]
    space, mesh = LevelSet(meshes), meshes[0]
    moved = mesh.with_vertices(Rotation.from_rotvec([2, 1, -1]).apply(mesh.vertices) + 50)
    first, same, other = space.encode([mesh, moved, meshes[1]])
    assert space.manifold.dist(first, same) < 0.25 * space.manifold.dist(first, other)
    sequence = gj.geodesic_sequence(space, mesh, meshes[1], [0, 1])
    volumes = [np.linalg.det(x.vertices[x.faces]).sum() for x in sequence.meshes()]
    expected = [np.linalg.det(x.vertices[x.faces]).sum() for x in meshes[:2]]
    assert_allclose(volumes, expected, rtol=0.03)
    frames = gj.viz.sequence(sequence).frames
    assert_array_equal([len(x.data[0].i) for x in frames], [len(x.faces) for x in sequence.frames])


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (GRID, "empty"),
        (GRID.with_voxels(GRID.voxels + 0.5), "integers"),
        (move_image(draw_ellipsoid(GRID, 15), np.eye(2), 0, 10), "unit"),
        (move_image(draw_ellipsoid(GRID, 15), np.eye(2), 0, 3), "beyond the grid"),
        (draw_ellipsoid(build_grid((9, 9, 9)), 4), "3D"),
        (gj.Mesh(np.eye(3), [[0, 1, 2]]), "closed"),
    ],
)
def test_invalid_shape_is_reported_by_index(plates, shape, message):
    space, masks, _, _ = plates
    with pytest.raises(gj.BadSubjects, match=f"shape 1: .*{message}"):
        space.encode([masks[0], shape])


@pytest.mark.slow
def test_mirror_image_of_a_chiral_shape_is_rejected_unless_allowed():
    voxels = np.zeros((24, 18, 14), bool)
    voxels[:, :5, :5] = voxels[:5, :, :5] = voxels[-5:, :5, :] = True
    shape, mirrored = gj.images.Image(voxels), gj.images.Image(voxels[::-1])
    with pytest.raises(gj.BadSubjects, match=r"shape 1: .*mirror"):
        LevelSet(shape).encode([shape, mirrored])
    assert np.isfinite(LevelSet(shape, allow="mirrored").encode(mirrored)).all()


def test_mask_array_is_not_taken_for_a_distance_map(plates):
    space, _, maps, _ = plates
    with pytest.raises(gj.InputError, match="as an Image"):
        space.encode(maps < 0)
