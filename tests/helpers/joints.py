"""A synthetic ball-and-socket joint, and a collision test that shares no code with geomjax."""

import numpy as np
from scipy.spatial.transform import Rotation

import geomjax as gj
from tests.helpers.oracle import apply_random_poses

_SECTOR_COUNT = 10
GAP = 1.5  # between the spheres on which the ball and the socket lie


def revolve_profile(radii, heights):
    """Return a surface of revolution with a vertex on the axis at its start, and an open end."""
    angles = np.arange(_SECTOR_COUNT) * 2 * np.pi / _SECTOR_COUNT
    rings = np.stack(
        np.broadcast_arrays(
            radii[1:, None] * np.cos(angles), radii[1:, None] * np.sin(angles), heights[1:, None]
        ),
        axis=-1,
    )
    indices = np.vstack(
        [np.zeros(_SECTOR_COUNT, int), 1 + np.arange(rings[..., 0].size).reshape(-1, _SECTOR_COUNT)]
    )
    a, b, c, d = (
        x.ravel() for rows in (indices[:-1], indices[1:]) for x in (rows, np.roll(rows, 1, 1))
    )
    faces = np.vstack([np.column_stack([a, c, d]), np.column_stack([a, d, b])[_SECTOR_COUNT:]])
    return np.vstack([[0, 0, heights[0]], rings.reshape(-1, 3)]), faces


def generate_joints(count=16, seed=0, flexion=0.1):
    """Return a cohort of two open surfaces in random poses, with each subject's parameters.

    The length of the socket's shaft varies most, which moves its centroid. The ball's stem is
    tilted in proportion to its own length, and flexed at random by `flexion` radians.
    """
    rng = np.random.default_rng(seed)
    lengths, stems, radii = rng.normal([40, 20, 10], [6, 2, 0.5], (count, 3)).T
    tilts, flexions = 0.05 * (stems - 20), rng.normal(0, flexion, count)
    shapes = []
    for length, stem, radius, tilt, angle in zip(
        lengths, stems, radii, tilts, flexions, strict=True
    ):
        cup, head, outer = np.linspace(0, 1, 4), np.linspace(0, 2.4, 7), radius + GAP
        socket, socket_faces = revolve_profile(
            np.append(outer * np.sin(cup), [15, 14, 12, 12]),
            np.append(outer * np.cos(cup), [8, 16, 8 + length / 2, length]),
        )
        ball, ball_faces = revolve_profile(
            np.append(radius * np.sin(head), [5, 5]), np.append(radius * np.cos(head), [-13, -stem])
        )
        ball = Rotation.from_rotvec([angle, tilt, 0]).apply(ball)
        shapes.append(np.vstack([socket, ball]) + rng.normal(0, 0.02, (len(socket) + len(ball), 3)))
    vertices = np.split(apply_random_poses(np.array(shapes), seed), [len(socket)], axis=1)
    columns = {"length": lengths, "stem": stems, "tilt": tilts, "flexion": flexions}
    parts = (
        gj.Cohort(vertices[0], socket_faces, columns=columns),
        gj.Cohort(vertices[1], ball_faces),
    )
    return gj.join_structures(dict(zip(["socket", "ball"], parts, strict=True)))


def count_crossings(mesh):
    """Count the edges of either of two structures that cross a triangle of the other."""
    parts, count = [*gj.split_structures(mesh).values()], 0
    corners = [np.asarray(part.vertices, float)[np.asarray(part.faces)] for part in parts]
    for edges, triangles in corners, corners[::-1]:
        p, q = (x.reshape(-1, 1, 3) for x in (edges, np.roll(edges, 1, axis=1)))
        a, b, c = triangles.swapaxes(0, 1)
        normals = np.cross(b - a, c - a)
        straddles = np.vecdot(p - a, normals) * np.vecdot(q - a, normals) < 0
        u, v, w = (np.vecdot(np.cross(x - p, y - p), q - p) for x, y in [(a, b), (b, c), (c, a)])
        count += np.sum(straddles & (u * v > 0) & (v * w > 0))
    return count


def displace_ball(cohort, rows, shift=0, angle=0):
    """Return the vertices, with the ball of `rows` shifted along the socket's axis and rotated."""
    vertices, start = cohort.vertices.copy(), cohort.structures[0][1]
    for socket, ball in (np.split(vertices[row], [start]) for row in rows):
        axis = socket[0] - socket[-_SECTOR_COUNT:].mean(axis=0)
        axis /= np.linalg.norm(axis)
        ball[:] = Rotation.from_rotvec(angle * axis).apply(ball - ball[0]) + ball[0] + shift * axis
    return vertices
