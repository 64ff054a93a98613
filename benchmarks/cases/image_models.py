"""Eigenimages, appearance models, level-set shape models and atlases, on held-out real images."""

from functools import partial

import numpy as np
from harness import register_case, time_once
from image_sets import list_hippocampi, read_hips, summarise_landmarks

import geomjax as gj
from geomjax.registration.thin_plate_spline import compute_spline_weights

EIGENIMAGE_GRID, EIGENIMAGE_COUNT = (100, 100), 50
START_ERROR = 3  # Pixels, as the standard deviation of a start's offset along each axis.
MISALIGNED_ERROR = 10  # Pixels.


def read_images(paths):
    return [gj.read_image(path) for path in paths]


def compute_dice(first, second):
    return 2 * np.sum(first & second) / (first.sum() + second.sum())


def measure_eigenimages(context):
    """Scikit-learn gets the same resampled voxels."""
    from sklearn.decomposition import PCA

    training, test = (read_images(split.paths) for split in read_hips(context))
    count = min(EIGENIMAGE_COUNT, len(training) - 1)
    fit = partial(gj.segmentation.fit_eigenimages, training, count, EIGENIMAGE_GRID)
    timings, model = context.time_call(fit, repeats=2)
    rows, test_rows = (
        np.array([model.resample(x).voxels.ravel() for x in y]) for y in (training, test)
    )
    peer = PCA(count, svd_solver="full").fit(rows)
    reconstructions = {
        "rmse": np.array([model.reconstruct(x).voxels.ravel() for x in model.scores(test)]),
        "scikit_learn_rmse": peer.inverse_transform(peer.transform(test_rows)),
    }
    errors = {
        k: float(np.sqrt(np.mean((x - test_rows) ** 2))) / 255 for k, x in reconstructions.items()
    }
    return timings | errors | {f"ratio_{i + 1}": float(model.variance_ratios[i]) for i in range(3)}


def measure_appearance_search(context):
    """The search starts from the mean shape, in the true pose with a random offset."""
    training, test = read_hips(context)
    fit = partial(gj.segmentation.fit_appearance_model, read_images(training.paths))
    seconds, model = time_once(partial(fit, training.landmarks))
    offsets = np.random.default_rng(0).normal(0, START_ERROR, (len(test.paths), 1, 2))
    problems = [*zip(read_images(test.paths), test.landmarks + offsets, strict=True)]
    timings, solutions = context.time_call(
        lambda: [model.search(*problem) for problem in problems], len(problems), repeats=1
    )
    metrics = summarise_landmarks(np.array([x.value for x in solutions]), test.landmarks)
    converged = float(np.mean([x.converged for x in solutions]))
    return {"training_seconds": seconds, "converged_fraction": converged} | timings | metrics


def measure_appearance_learning(context):
    """The landmarks, which the learning does not see, are mapped to the common frame."""
    training = read_hips(context)[0]
    images = read_images(training.paths)
    learn = partial(gj.segmentation.learn_appearance_model, images)
    seconds, solution = time_once(learn)
    initial, metrics = learn(max_rounds=0).value, {}
    for name, (model, vertices, _) in {"before": initial, "after": solution.value}.items():
        pairs = zip(vertices, training.landmarks, strict=True)
        points = np.array([compute_spline_weights(*x) @ initial.vertices.mean(0) for x in pairs])
        errors = np.linalg.norm(points - np.median(points, axis=0), axis=-1).mean(axis=1)
        metrics[f"median_spread_{name}"] = float(np.median(errors))
        slopes = np.gradient(np.asarray(model.texture([]).voxels)[3:-3, 3:-3])
        metrics[f"gradient_energy_{name}"] = float(np.mean(np.square(slopes)))
    is_misaligned = errors > MISALIGNED_ERROR
    lowest = np.argsort(solution.value.correlations)[: is_misaligned.sum()]
    return metrics | {
        "first_seconds": seconds,
        "converged": bool(solution.converged),
        "misaligned": int(is_misaligned.sum()),
        "misaligned_among_as_many_lowest": int(is_misaligned[lowest].sum()),
    }


def list_label_folds(context):
    _, paths, folds = list_hippocampi(context)
    images = read_images(paths)
    for fold in range(context.choose(folds.max() + 1, 1)):
        yield [[images[i] for i in np.flatnonzero(mask)] for mask in (folds != fold, folds == fold)]


def measure_level_set_model(context):
    """Project the true labels of unseen scans onto all modes, and onto none."""
    scores = []
    for training, test in list_label_folds(context):
        model = gj.fit_model(gj.spaces.LevelSet(training), training)
        maps = np.asarray(model.space.prepare(test))
        for expected, projected in zip(maps, model.shape(model.scores(maps)), strict=True):
            shapes = projected, model.mean_shape
            scores.append([compute_dice(np.asarray(x) < 0, expected < 0) for x in shapes])
    return dict(
        zip(("projection_dice", "mean_shape_dice"), np.mean(scores, 0).tolist(), strict=True)
    )


def measure_probability_atlas(context):
    """Predict the posterior hippocampus from the anterior one's pose, and also from its shape."""
    errors, scores = ({False: [], True: []} for _ in range(2))
    for training, test in list_label_folds(context):
        atlas = gj.segmentation.fit_probability_atlas(training, given=[1])
        for image in test:
            expected = image.voxels == 2
            for conditional in errors:
                prediction = atlas.predict(image, conditional=conditional).voxels[..., 0]
                errors[conditional].append(np.sum((prediction - expected) ** 2) / expected.sum())
                scores[conditional].append(compute_dice(prediction > 0.5, expected))
    metrics = {"improved_fraction": float(np.mean(np.less(errors[True], errors[False])))}
    for conditional, name in enumerate(["pose", "conditional"]):
        metrics[f"{name}_brier"] = float(np.mean(errors[conditional]))
        metrics[f"{name}_dice"] = float(np.mean(scores[conditional]))
    return metrics


def measure_snake(context):
    """The snake starts from the true labels, which is the best start that it could have."""
    scores, converged = [], []
    for image, labels in zip(*map(read_images, list_hippocampi(context)[:2]), strict=True):
        solution = gj.segmentation.evolve_snake(image, labels)
        scores.append(compute_dice(np.asarray(solution.value.voxels) < 0, labels.voxels > 0))
        converged.append(solution.converged)
    return {"mean_dice": float(np.mean(scores)), "converged_fraction": float(np.mean(converged))}


for name, run in {
    "eigenimages": measure_eigenimages,
    "appearance_search": measure_appearance_search,
    "appearance_learning": measure_appearance_learning,
    "level_set_model": measure_level_set_model,
    "probability_atlas": measure_probability_atlas,
    "snake": measure_snake,
}.items():
    register_case(f"image_models/{name}", run, needs_data=True)
