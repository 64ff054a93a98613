"""Morphologika files."""

from tests.helpers.landmark_stacks import format_morphologika, read_stack


def test_morphologika_labels_and_groups(tmp_path, skull_shapes):
    sections = "[labels]\nsex age\n[labelvalues]\nF 1\nM 2\nF 3\nF 4\n[groups]\nPan 1 Homo 3\n"
    columns = read_stack(tmp_path / "a.txt", sections + format_morphologika(skull_shapes)).columns
    assert columns["sex"].tolist() == [*"FMFF"]
    assert columns["group"].tolist() == ["Pan", "Homo", "Homo", "Homo"]
