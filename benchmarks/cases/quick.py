"""A short selection from the other suites, to compare two versions of geomjax."""

from harness import register_suite

register_suite(
    "quick",
    [
        "headline/encode.fcm",
        "headline/encode.glm",
        "headline/bscore",
        "headline/decode.dcm",
        "headline/decode.fcm",
        "headline/model",
        "gradients/fcm.bscore_batch",
        "reading/ply_binary",
        "landmarks/pca",
        "commands/fit:small:float32",
    ],
)
