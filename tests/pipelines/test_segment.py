"""`train-segmenter` and `segment`, on phantoms whose labels are known."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import geomjax as gj
from geomjax.images import Image
from geomjax.io.tables import write_table
from geomjax.pipelines.common import image_batches
from tests.helpers.commands import INJECTION_STRING, read_cells, run_geomjax
from tests.helpers.dicom import PATIENT_NAME, write_dicom
from tests.helpers.processes import run_on_two_processes

TRAINING_COUNT, TEST_COUNT = 20, 6
LEFT_ROW = 1  # in both tables


@pytest.fixture(scope="module")
def phantoms():
    return gj.datasets.generate_phantoms(TRAINING_COUNT + TEST_COUNT)


@pytest.fixture(scope="module")
def directory(phantoms, tmp_path_factory):
    """The test table ends with noise, a missing file and a volume."""
    directory, rows = tmp_path_factory.mktemp("phantoms"), []
    for index, images in enumerate(zip(phantoms.images, phantoms.label_images, strict=True)):
        is_left = index % TRAINING_COUNT == LEFT_ROW
        rows.append([f"images/{index}.tif", f"labels/{index}.png", "RL"[is_left]])
        for name, image in zip(rows[-1], images, strict=False):
            gj.write_image(directory / name, Image(image.voxels[:, :: -1 if is_left else 1]))
    rng = np.random.default_rng(0)
    gj.write_image(directory / "noise.png", Image(rng.integers(0, 256, (80, 80))))
    gj.write_image(directory / "volume.nii", Image(rng.random((8, 8, 8))))
    rows += [[name, "", "R"] for name in ("noise.png", "absent.png", "volume.nii")]
    for name, subset in ("train", rows[:TRAINING_COUNT]), ("test", rows[TRAINING_COUNT:]):
        columns = dict(zip(["image", "file", "side"], zip(*subset, strict=True), strict=True))
        write_table(directory / f"{name}.csv", columns | {"note": [INJECTION_STRING] * len(subset)})
    return directory


@pytest.fixture(scope="module")
def segmenter(directory):
    options = "--side=side", "--effort=0.2", "--out", directory / "segmenter"
    assert run_geomjax("train-segmenter", directory / "train.csv", *options) == 0
    return directory / "segmenter"


@pytest.fixture(scope="module")
def shapes(directory, segmenter):
    assert run_geomjax("segment", segmenter, directory / "test.csv", "--out", directory / "a") == 1
    return directory / "a"


def read_vertices(shapes):
    files = filter(None, read_cells(shapes / "subjects.csv")["file"])
    return np.array([gj.read_mesh(shapes / file).vertices for file in files])


def test_training_lists_invalid_rows_before_it_computes(directory, tmp_path, capsys):
    (table := directory / "invalid.csv").write_text(
        "image,file\nabsent.png,labels/0.png\nimages/1.tif,images/1.tif\nimages/2.tif,labels/2.png\n"
        "noise.png,labels/3.png\nimages/4.tif,a.tps\n"
    )
    gj.write_mesh(directory / "a.tps", gj.Mesh(np.eye(3, 2)))
    assert run_geomjax("train-segmenter", table, "--out", tmp_path / "out") == 1
    message = capsys.readouterr().err
    assert "absent.png does not exist" in message
    assert "intensities or probabilities" in message
    assert "noise.png has the shape (80, 80)" in message
    assert "TPS coordinates have y up" in message
    assert run_geomjax("train-segmenter", directory / "images", "--out", tmp_path / "out") == 1
    assert "has no shapes" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_masks_and_shapes_are_in_each_input_s_coordinates(shapes):
    table = read_cells(shapes / "subjects.csv")
    assert table["status"][:TEST_COUNT] == ["ok"] * TEST_COUNT
    assert set(table["note"]) == {f"'{INJECTION_STRING}"}
    for row, vertices in enumerate(read_vertices(shapes)):
        assert (shapes / table["image"][row]).is_file()
        mask, truth = (gj.read_image(shapes / table[x][row]) for x in ("mask", "input_file"))
        for label in 1, 2:
            a, b = mask.voxels == label, truth.voxels == label
            assert 2 * np.sum(a & b) / (a.sum() + b.sum()) > 0.85
        points = np.argwhere(truth.voxels)[:, ::-1]
        bounds = [vertices.min(axis=0), vertices.max(axis=0)]
        assert_allclose(bounds, [points.min(axis=0), points.max(axis=0)], atol=3)


@pytest.mark.slow
def test_flagged_rows_are_named_and_never_fitted(shapes, tmp_path):
    table = read_cells(shapes / "subjects.csv")
    assert table["file"][TEST_COUNT:] == table["mask"][TEST_COUNT:] == [""] * 3
    causes = "noise.png cannot be segmented", "absent.png does not exist", "is 3D"
    assert all(x in status for x, status in zip(causes, table["status"][TEST_COUNT:], strict=True))
    page = (shapes / "segmentation.html").read_text()
    assert page.index("noise.png (row 7") < page.index("images/20.tif (row 1")

    fit = "fit", shapes / "subjects.csv", "--side=side", "--out", tmp_path / "model"
    assert run_geomjax(*fit) == 1
    assert run_geomjax(*fit, "--skip-bad") == 0
    score = "score", tmp_path / "model", shapes / "subjects.csv", "--out", tmp_path / "scores.csv"
    assert run_geomjax(*score) == 1
    assert [*map(bool, read_cells(tmp_path / "scores.csv")["pc1"])] == [*map(bool, table["file"])]


@pytest.mark.slow
def test_loaded_segmenter_matches_command(phantoms, segmenter, shapes):
    result = gj.load(segmenter).segment(phantoms.images[TRAINING_COUNT])
    assert_allclose(result.vertices, read_vertices(shapes)[0], atol=1e-3)


@pytest.mark.slow
def test_interrupted_run_resumes_and_repeats_changed_files(
    directory, segmenter, shapes, tmp_path, monkeypatch
):
    segment_batch, batches = image_batches.ImageBatches._segment_batch, []

    def record_batch(self, rows):
        batches.append(rows[0])
        if batches == [0, 3, 6]:
            raise KeyboardInterrupt
        return segment_batch(self, rows)

    monkeypatch.setattr(image_batches, "BATCH_SIZE", 3)
    monkeypatch.setattr(image_batches.ImageBatches, "_segment_batch", record_batch)
    command = "segment", segmenter, directory / "test.csv", "--skip-bad", "--out", tmp_path
    assert run_geomjax(*command) == 130
    assert not (tmp_path / "subjects.csv").exists()
    (directory / "images/24.tif").touch()
    assert run_geomjax(*command) == 0
    assert batches == [0, 3, 6, 3, 6]
    assert_array_equal(read_vertices(tmp_path), read_vertices(shapes))
    assert (tmp_path / "masks/1.tif").read_bytes() == (shapes / "masks/1.tif").read_bytes()
    assert not (tmp_path / ".unfinished").exists()


@pytest.mark.slow
def test_processes_and_devices_match_one_device(directory, segmenter, shapes, tmp_path):
    command = "segment", segmenter, directory / "test.csv", "--skip-bad", "--out", tmp_path
    statuses, outputs = run_on_two_processes(*command, JAX_NUM_CPU_DEVICES="2")
    assert statuses == [0, 0], outputs
    assert_allclose(read_vertices(tmp_path), read_vertices(shapes), atol=0.05)
    assert len([*tmp_path.glob("masks/*")]) == TEST_COUNT
    assert json.loads((tmp_path / "segmentation.run.json").read_text())["devices"]["count"] == 4


@pytest.mark.slow
def test_given_landmarks_constrain_left_subject(directory, segmenter, shapes, tmp_path):
    expected = read_vertices(shapes)[LEFT_ROW, [5, 30]] + [1.5, -1]
    write_table(
        tmp_path / "known.csv", {"label": [5, 30], "x": expected[:, 0], "y": expected[:, 1]}
    )
    image = directory / f"images/{TRAINING_COUNT + LEFT_ROW}.tif"
    write_table(tmp_path / "a.csv", {"image": [image], "side": ["L"], "known": ["known.csv"]})
    options = "--landmarks=known", "--out", tmp_path / "out"
    assert run_geomjax("segment", segmenter, tmp_path / "a.csv", *options) == 0
    assert_allclose(read_vertices(tmp_path / "out")[0, [5, 30]], expected, atol=0.1)


@pytest.mark.slow
def test_dicom_series_give_nifti_masks_without_patient_tags(tmp_path):
    """The labels are cropped, so they are on other grids than their images."""
    images, label_images, *_ = gj.datasets.generate_phantoms(12, dimension=3)
    rows = ["image,file"]
    for index, (image, labels) in enumerate(zip(images, label_images, strict=True)):
        name = f"{'train' if index else 'test'}/{index}"
        for z, pixels in enumerate(image.voxels.T * (1000 / image.voxels.max())):
            write_dicom(tmp_path / name / f"IM{z}", pixels.clip(0), (0, 0, z), instance=z)
        points = np.argwhere(labels.voxels)
        gj.write_image(
            tmp_path / f"{index}.nrrd", labels.crop([points.min(0) - 2, points.max(0) + 2])
        )
        rows += [f"{name},{index}.nrrd"] * bool(index)
    (tmp_path / "a.csv").write_text("\n".join(rows))
    model, shapes = tmp_path / "out/model", tmp_path / "out/shapes"
    assert run_geomjax("train-segmenter", tmp_path / "a.csv", "--effort=0.1", "--out", model) == 0
    assert run_geomjax("segment", model, tmp_path / "test", "--out", shapes) == 0
    mask, truth = gj.read_image(shapes / "masks/1.nii.gz"), label_images[0]
    assert_allclose(mask.affine, truth.affine)
    assert np.mean((mask.voxels == truth.voxels)[(mask.voxels + truth.voxels) > 0]) > 0.7
    files = filter(lambda path: path.is_file(), (tmp_path / "out").rglob("*"))
    assert not any(PATIENT_NAME.encode() in path.read_bytes() for path in files)
