"""Landmarks in CSV files and workbooks, with a row per landmark, specimen or coordinate."""

from geomjax.io.formats.landmark_tables.reader import (
    declares_landmarks,
    read,
    tabulate_landmarks,
    write,
)

__all__ = ["declares_landmarks", "read", "tabulate_landmarks", "write"]
