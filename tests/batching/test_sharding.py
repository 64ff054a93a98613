"""Batches that the caller shards over a device mesh."""

import os
import subprocess
import sys

import pytest

from tests.helpers.marks import mark_slow


@pytest.mark.parametrize(
    "options",
    [
        "pdm explicit single value",
        mark_slow("pdm automatic chunked gradient"),
        mark_slow("fcm explicit chunked value"),
        mark_slow("kendall explicit chunked gradient"),
        mark_slow("fcm manual single gradient"),
        mark_slow("dcm manual chunked value"),
        mark_slow("glm automatic single value"),
    ],
)
def test_sharded_batch_matches_single_device_without_gather(options, pytestconfig):
    run_on_four_devices("check_sharded_batch", options, pytestconfig)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["explicit context", "automatic context", "explicit none"])
def test_eager_fit_and_scores_follow_callers_sharding(options, pytestconfig):
    run_on_four_devices("check_eager_calls", options, pytestconfig)


@pytest.mark.slow
def test_resident_fit_on_four_devices_matches_single_device(pytestconfig):
    run_on_four_devices("check_resident_fit", "", pytestconfig)


def run_on_four_devices(function_name, options, pytestconfig):
    script = f"from tests.helpers.sharding import *; {function_name}(*{options.split()})"
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == 0, result.stderr
