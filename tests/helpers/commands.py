"""Running commands in the test process, and reading their tables."""

import csv

import numpy as np

from geomjax.cli import main

INJECTION_STRING = "=</script><img src=x onerror=document.title=1><b>$x$ %{y} &amp; é"


def run_geomjax(*arguments):
    return main([str(argument) for argument in arguments])


def read_columns(path):
    with path.open(encoding="utf-8") as file:
        return {name: np.array(cells) for name, *cells in zip(*csv.reader(file), strict=True)}


def read_cells(path):
    """Like `read_columns`, with lists, so that entire tables can be compared."""
    return {name: cells.tolist() for name, cells in read_columns(path).items()}
