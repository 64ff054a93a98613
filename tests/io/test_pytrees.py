"""Trees of modules in model files."""

import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import geomjax as gj
from geomjax.io import pytrees
from geomjax.segmentation import Segmenter
from tests.helpers.commands import run_geomjax


@pytest.fixture(scope="module")
def tree(femurs):
    """A segmenter whose fields hold each kind of node, without training."""
    model = gj.fit_model(gj.PointDistribution(femurs[0]), femurs)
    mesh = gj.Mesh(np.eye(2), values={"a": [1, 2]}, landmark_labels=["x", "y"])
    image = gj.images.Image(jnp.ones((2, 2)), unit="mm")
    instance = object.__new__(Segmenter)
    vars(instance).update(dict.fromkeys(Segmenter.__dataclass_fields__))
    vars(instance).update(template=mesh, search=(model, image, [1.5, True, "text", np.int8(3)]))
    return instance


def test_round_trip_keeps_types_and_values(tree, tmp_path):
    gj.save(tmp_path / "segmenter.npz", tree)
    loaded = gj.load(tmp_path)
    assert eqx.tree_equal(loaded.template, tree.template)
    assert eqx.tree_equal(loaded.search[1:], tree.search[1:])
    assert isinstance(loaded.search[1].voxels, jax.Array)
    assert isinstance(loaded.search[1].affine, np.ndarray)
    np.testing.assert_array_equal(loaded.search[0].pca.modes, tree.search[0].pca.modes)


@pytest.mark.parametrize(("old", "new"), [('"Mesh"', '"Path"'), ('"faces": {', '"cells": {')])
def test_unknown_class_or_field_is_damage(tree, tmp_path, old, new):
    gj.save(path := tmp_path / "a.npz", tree)
    arrays = dict(np.load(path))
    header = arrays["header"].item()
    assert json.loads(header)["kind"] == "tree"
    np.savez(path, **arrays | {"header": header.replace(old, new)})
    with pytest.raises(gj.InputError, match=r"is damaged.*unknown object"):
        gj.load(path)


def test_unlisted_class_is_not_saved(tree, tmp_path):
    with pytest.raises(gj.InputError, match="Sphere cannot be saved"):
        gj.save(tmp_path / "a.npz", eqx.tree_at(lambda x: x.search, tree, gj.Sphere(2)))


def test_commands_name_wrong_kind_of_model(tree, tmp_path, capsys):
    gj.save(tmp_path / "a/segmenter.npz", tree)
    gj.save(tmp_path / "b/model.npz", tree.search[0])
    assert run_geomjax("score", tmp_path / "a", tmp_path, "--out", tmp_path / "x.csv") == 1
    assert "holds a segmenter, not a shape model" in capsys.readouterr().err
    for source in "b", "b/model.npz":
        assert run_geomjax("segment", tmp_path / source, tmp_path, "--out", tmp_path / "x") == 1
        assert "geomjax train-segmenter" in capsys.readouterr().err


def assert_round_trip(model, path):
    gj.save(path, model)
    leaves = [jax.tree.leaves(x) for x in (gj.load(path), model)]
    for loaded, original in zip(*leaves, strict=True):
        np.testing.assert_allclose(loaded, original, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_image_models_round_trip(tmp_path):
    images, label_images, landmarks, _ = gj.datasets.generate_phantoms(8)
    for model in (
        gj.segmentation.fit_eigenimages(images, grid_shape=(8, 8)),
        gj.segmentation.fit_appearance_model(images, landmarks),
        gj.segmentation.fit_probability_atlas(label_images, given=[1]),
    ):
        assert_round_trip(model, tmp_path / "a.npz")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["aam", "level-set"])
def test_other_methods_round_trip(tmp_path, method):
    images, label_images, *_ = gj.datasets.generate_phantoms(8)
    segmenter = gj.segmentation.train_segmenter(images, label_images, method=method, effort=0.01)
    assert_round_trip(segmenter, tmp_path / "a.npz")
    assert gj.load(tmp_path / "a.npz").method == method


@pytest.mark.parametrize(
    ("name", "stored_fields"),
    [
        ("Segmenter", "template boundary detector search check labeller channel_count resolution"),
        ("Boundary", "cells edges long_axis anchors"),
        ("Detector", "network axes grid_shape rotations scales extents"),
        ("PatchNetwork", "weights gains biases"),
        ("QualityCheck", "network step typical_metrics"),
        ("VoxelLabeller", "labels network step"),
        ("ActiveShapeSearch", "model modes boundary predictors"),
        ("PointPredictor", "network spread step"),
        ("ActiveAppearanceSearch", "basis stages"),
        ("UpdateStage", "warp cells matrix error_root"),
        ("Warp", "control_indices template weights interpolators affine"),
        ("Image", "voxels affine unit"),
        (
            "AppearanceModel",
            "template shape_pca texture_pca pca shape_weight sampler search_basis search_levels",
        ),
        ("Eigenimages", "mean pca"),
        ("ProbabilityAtlas", "probabilities labels given frame regression"),
        ("LevelSetSearch", "region_term modes vertex_modes samples orientation"),
        ("RegionTerm", "network mean boundary template coarse_centres fine_centres"),
        ("TextureSampler", "warp mask"),
    ],
)
def test_stored_fields_are_stable(name, stored_fields):
    """Model files hold these names. To rename one, add a migration."""
    assert pytrees._list_fields(pytrees._list_classes()[name]) == stored_fields.split()
