"""Each segmentation method on MR images of hippocampi and on radiographs of hips.

Flagged fits count in every measure of accuracy. Times exclude the reading of files.
"""

from functools import partial

import numpy as np
from harness import register_case, time_once
from image_sets import list_hippocampi, measure_dice, read_hips, summarise_dice, summarise_landmarks

import geomjax as gj

METHODS = "asm", "aam", "level-set"
HEALTHY_GROUP, DISEASED_GROUP = "a", "eh"
SMOKE_EFFORT = 0.02


def train_and_time(context, method, images, shapes, test_images, label_images=None):
    """Return the timings and the results. The first fold's training includes compilation."""
    effort = context.choose(1, SMOKE_EFFORT)
    options = {"method": method, "label_images": label_images, "effort": effort}
    seconds, segmenter = time_once(
        partial(gj.segmentation.train_segmenter, images, shapes, **options)
    )
    timings, results = context.time_call(
        lambda: [*segmenter.segment_all(test_images)], len(test_images), repeats=2
    )
    return {"training_seconds": seconds} | timings, results


def cross_validate_hippocampi(method, context):
    """All folds share one registration, in which each surface is fitted alone to the template.

    The training time is that of the first fold, plus that of the registration of all scans.
    """
    from geomjax.segmentation.training_shapes import find_training_shapes

    *paths, folds = list_hippocampi(context)
    images, labels = ([*map(gj.read_image, column)] for column in paths)
    registration_seconds, shapes = time_once(partial(find_training_shapes, labels))
    rows = np.delete(np.arange(len(images)), [*shapes.faults])
    scores, flagged_count, timings = {}, 0, []
    for fold in range(context.choose(folds.max() + 1, 1)):
        indices, test_rows = np.flatnonzero(folds[rows] != fold), np.flatnonzero(folds == fold)
        fold_timings, results = train_and_time(
            context,
            method,
            [images[row] for row in rows[indices]],
            shapes.cohort[indices],
            [images[row] for row in test_rows],
            [shapes.label_images[index] for index in indices],
        )
        timings.append(fold_timings)
        for row, result in zip(test_rows, results, strict=True):
            expected = labels[row].voxels
            scores[row] = measure_dice(
                result.mask.voxels if result.mask else 0 * expected, expected
            )
            flagged_count += bool(result.cause)
    timings[0]["training_seconds"] += registration_seconds
    metrics = summarise_dice([*scores.values()], folds[[*scores]] == 0)
    return timings[0] | metrics | {"flagged": flagged_count}


def measure_hips(method, context):
    training, test = read_hips(context)
    images, test_images = ([*map(gj.read_image, split.paths)] for split in (training, test))
    timings, results = train_and_time(context, method, images, training.landmarks, test_images)
    return timings | {
        "output": np.array([result.vertices for result in results]),
        "flagged": sum(bool(result.cause) for result in results),
    }


def assess_hips(context, output):
    """Compare with the given landmarks, also by a B-score that is fitted to the training set."""
    (training, test), found = read_hips(context), np.array(output, float)
    metrics = summarise_landmarks(found, test.landmarks)
    if context.settings.smoke:
        return metrics
    groups = HEALTHY_GROUP, DISEASED_GROUP
    is_labelled, is_finite = np.isin(training.groups, groups), np.isfinite(found).all(axis=(1, 2))
    is_diseased = training.groups[is_labelled] == DISEASED_GROUP
    bscore = gj.fit_bscore(gj.Kendall(8, 2), training.landmarks[is_labelled], is_diseased)
    scores = [
        np.asarray(bscore.score(x[is_finite], allow=["mirrored"])) for x in (found, test.landmarks)
    ]
    test_groups = test.groups[is_finite]
    mask = np.isin(test_groups, groups)
    aucs = [gj.separation(x[mask], test_groups[mask] == DISEASED_GROUP).auc for x in scores]
    return metrics | {
        "bscore_correlation": float(np.corrcoef(scores)[0, 1]),
        "median_bscore_difference": float(np.median(np.abs(scores[0] - scores[1]))),
        "auc_found": float(aucs[0].value),
        "auc_given": float(aucs[1].value),
    }


for method in METHODS:
    register_case(
        f"segmentation/hippocampus.{method}",
        partial(cross_validate_hippocampi, method),
        goal="Dice ≥ 0.87, worst ≥ 0.75, 10× ANTs, training < 300 s" * (method == METHODS[0]),
        needs_data=True,
    )
for method in METHODS[:2]:  # A level set needs a closed boundary.
    register_case(
        f"segmentation/hips.{method}",
        partial(measure_hips, method),
        assess=assess_hips,
        goal="median < 2.5 px, 90% < 5 px, 5× menpofit" * (method == METHODS[0]),
        needs_data=True,
    )
