"""Surfaces from label images, and the repair of meshes as they are read."""

import nibabel
import numpy as np
import pytest
import SimpleITK
import trimesh
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import geomjax as gj
from tests.helpers.surfaces import to_trimesh

RADII, CENTRE = np.array([14, 9, 7]), np.array([30, -20, 100])


def build_label_image(handedness):
    """An ellipsoid of labels 1 and 2, with a cavity and stray voxels, on an oblique grid."""
    axes = Rotation.from_rotvec([0.3, -0.5, 0.2]).as_matrix() * [handedness * 0.8, 1, 1.5]
    origin = CENTRE - axes @ [24, 20, 14]
    offsets = np.moveaxis(np.indices((48, 40, 28)), 0, -1) @ axes.T + origin - CENTRE
    voxels = (np.linalg.norm(offsets / RADII, axis=-1) < 1) * np.where(offsets[..., 0] < 0, 1, 2)
    voxels[22:26, 19:22, 13:15], voxels[0, 0, 0], voxels[44:47, 1:4, 1:4] = 0, 1, 2
    return voxels.astype("u1"), axes, origin


def write_image(path, voxels, axes, origin):
    if ".nii" in path.name:
        affine = np.vstack([np.column_stack([axes, origin]), [0, 0, 0, 1]])
        affine[:2] *= -1  # LPS to RAS
        return nibabel.save(nibabel.Nifti1Image(voxels, affine), path)
    image, spacing = SimpleITK.GetImageFromArray(voxels.T), np.linalg.norm(axes, axis=0)
    image.SetSpacing(spacing), image.SetOrigin(origin), image.SetDirection((axes / spacing).ravel())
    return SimpleITK.WriteImage(image, path)


@pytest.mark.parametrize("handedness", [1, -1])
@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mhd"])
def test_label_image_gives_smooth_boundary_in_world_coordinates(tmp_path, name, handedness):
    write_image(tmp_path / name, *build_label_image(handedness))
    surface = to_trimesh(gj.read_surface(tmp_path / name))
    assert (surface.body_count, surface.euler_number, surface.is_watertight) == (1, 2, True)
    assert_allclose(surface.volume, 4 / 3 * np.pi * RADII.prod(), rtol=0.015)
    scaled = (surface.vertices - CENTRE) / RADII
    distances = (np.sum(scaled**2, axis=1) - 1) / np.linalg.norm(2 * scaled / RADII, axis=1)
    assert np.abs(distances).max() < 1.5 / 2  # half of a voxel's longest side
    assert np.abs(distances).mean() < 0.15
    true_normals = trimesh.unitize((surface.triangles_center - CENTRE) / RADII**2)
    assert np.sum(true_normals * surface.face_normals, axis=1).mean() > np.cos(np.radians(8))
    half = to_trimesh(gj.read_surface(tmp_path / name, labels=2))
    assert_allclose(half.center_mass - CENTRE, [3 / 8 * RADII[0], 0, 0], atol=0.25)


@pytest.mark.parametrize(
    ("modify_voxels", "labels", "message"),
    [
        (lambda v: v, [1, 7], "no label 7, only 1, 2"),
        (lambda v: 0 * v, None, "no positive voxel"),
        (lambda v: v * np.float32(0.3), None, "intensities or probabilities"),
        (
            lambda v: v * np.arange(28, 56, dtype="u1") + np.arange(40, dtype="u1")[:, None],
            None,
            "look like intensities",
        ),
        (lambda v: np.stack([v, v], -1), None, "one volume"),
        (lambda v: v[:3, :3, :3], None, "only isolated voxels"),
    ],
)
def test_image_without_surface_is_rejected(tmp_path, modify_voxels, labels, message):
    voxels, *frame = build_label_image(1)
    write_image(tmp_path / "a.nii", modify_voxels(voxels), *frame)
    with pytest.raises(gj.InputError, match=message):
        gj.read_surface(tmp_path / "a.nii", labels)
    with pytest.raises(gj.InputError, match=r"is an image\. Use read_surface"):
        gj.read_cohort(tmp_path)


@pytest.mark.parametrize("name", ["a.nii.gz", "A.MHA"])
def test_wrong_checksum_is_rejected(tmp_path, name):
    path = tmp_path / name.lower()
    write_image(path, *build_label_image(1))
    if "MHA" in name:
        SimpleITK.WriteImage(SimpleITK.ReadImage(path), path, useCompression=True)
    content = bytearray((path := path.rename(tmp_path / name)).read_bytes())
    assert to_trimesh(gj.read_surface(path, np.array([1, 2]))).is_watertight
    content[-2 if "MHA" in name else -6] ^= 1
    path.write_bytes(content)
    with pytest.raises(gj.InputError, match="corrupt, truncated"):
        gj.read_surface(path)


def test_triangle_soup_is_repaired(tmp_path):
    sphere = trimesh.creation.icosphere(4)
    faces = np.vstack(
        [sphere.faces[1:, ::-1], sphere.faces[5:7], [[3, 3, 4]]]
    )  # a hole, duplicates
    faces[10:20] = faces[10:20, ::-1]
    corner_points = np.vstack([sphere.vertices[faces].reshape(-1, 3), 5 + 0.1 * np.eye(3)])
    gj.write_mesh(
        tmp_path / "a.ply", gj.Mesh(corner_points, np.arange(len(corner_points)).reshape(-1, 3))
    )
    clean = to_trimesh(gj.read_surface(tmp_path / "a.ply"))
    assert (clean.is_watertight, clean.is_winding_consistent, clean.body_count) == (True, True, 1)
    assert_allclose(clean.volume, sphere.volume, rtol=1e-6)
