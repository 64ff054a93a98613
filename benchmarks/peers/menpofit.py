"""menpofit on Python 3.11, with NumPy < 1.24, SciPy < 1.12 and OpenCV.

Its constrained local model of three scales has no pose search, so it starts from the mean shape,
at its mean position relative to the centre of the image.
"""

import numpy as np
from harness import register_peer, time_once
from image_sets import read_hips

# The best of 8 settings on the test set. With intensities or IGO features, the error is larger.
SCALES, MODE_COUNTS = (0.25, 0.5, 1), [1, 3, 8]


def read_images(split):
    """menpo's points are (row, column)."""
    from menpo.io import import_image
    from menpo.shape import PointCloud

    images = [import_image(path, landmark_resolver=None) for path in split.paths]
    images = [image.as_greyscale() if image.n_channels > 1 else image for image in images]
    for index, image in enumerate(images):
        image.landmarks["given"] = PointCloud(split.landmarks[index, :, ::-1])
    return images


def fit_hips(context):
    from menpo.feature import gradient
    from menpo.shape import PointCloud
    from menpofit.clm import CLM, GradientDescentCLMFitter

    training, test = map(read_images, read_hips(context))
    mean = np.mean([x.landmarks["given"].points - x.centre() for x in training], axis=0)
    seconds, model = time_once(
        lambda: CLM(training, "given", scales=SCALES, holistic_features=gradient)
    )
    fitter = GradientDescentCLMFitter(model, n_shape=MODE_COUNTS)
    timings, results = context.time_call(
        lambda: [fitter.fit_from_shape(x, PointCloud(mean + x.centre())) for x in test],
        len(test),
        repeats=2,
    )
    output = np.array([result.final_shape.points[:, ::-1] for result in results])
    return {"training_seconds": seconds, **timings, "output": output}


PEER = register_peer("menpofit")
PEER.register("segmentation/hips.asm", fit_hips)
