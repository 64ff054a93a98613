"""Tables of subjects and of numbers, as text files and workbooks."""

import csv
from datetime import datetime

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import geomjax as gj
from geomjax._core.values import compute_label_key
from geomjax.io.cohort import subjects
from geomjax.io.formats import sheets
from geomjax.io.tables import read_numbers, read_table, write_table


@pytest.mark.parametrize(
    "text",
    [
        "file,id,age\na b.ply,007,61.5\nc.ply,é,\n",
        "\ufefffile;id;age\r\na b.ply;007;61,5\r\nc.ply;é;\r\n",
        "file\tid\tage\na b.ply\t007\t61,5\nc.ply\té\n",
        'Our study, 2024\n\nfile, id , age,\n,,,\n "a b.ply" , 007,61.5,\nc.ply,é\n\n',
    ],
)
def test_read_table_accepts_spreadsheet_exports(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    expected = {"file": ["a b.ply", "c.ply"], "id": ["007", "é"], "age": ["61.5", ""]}
    assert read_table(tmp_path / "t.csv") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "column 'file'"),
        (b"mesh,age\na.ply,3", "column 'file'"),
        (b"file,age\n", "no subjects"),
        (b"file_a b,file_a/b\na.ply,b.ply", "same structure"),
        (b"file,age\na.ply,3,5", "line 2: there are more cells"),
        (b"file,Age,age\na.ply,3,4", "two columns"),
        (b'file,note\na.ply,"open\nb.ply,x\n', "quot"),
        (b"file\n\x81.ply", "not text in UTF-8, UTF-16 or Windows-1252"),
    ],
)
def test_invalid_tables_report_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(gj.InputError, match=message):
        read_table(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1.5\n-2\nnan\n", {"t": [1.5, -2, np.nan]}),
        ("depth\r\n1,5\r\n-2\r\n", {"depth": [1.5, -2]}),
        ("Scan,2024\nside,a\nleft,1\nright,2", {"a": [1, 2]}),
        ("a,b\n(mm),-\n1,5\n2,6\n", {"a": [1, 2], "b": [5, 6]}),
        ("a,b\n1,5\n2,\n", {"a": [1, 2], "b": [5, np.nan]}),
        ("\ufeffOur scan\n\na;b\n1,5;2\n3;4,5", {"a": [1.5, 3], "b": [2, 4.5]}),
    ],
)
def test_tables_of_numbers(tmp_path, text, expected):
    (tmp_path / "t.csv").write_bytes(text.encode())
    np.testing.assert_equal(read_numbers(tmp_path / "t.csv"), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n#DIV/0!,1\n2,3", "line 2: '#DIV"),
        ("a\n1\n2\nx", "line 4: 'x' is not"),
        ("1.5,2.5\n3.5,4.5", "more cells"),
        ("a", "needs one row"),
    ],
)
def test_invalid_tables_of_numbers_report_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(gj.InputError, match=message):
        read_numbers(tmp_path / "t.csv")


def test_labels_match_in_any_spelling():
    assert [*map(compute_label_key, [" OA ", "2.0", "2.5", "02", "3,0"])] == [
        "oa",
        "2",
        "2.5",
        "02",
        "3",
    ]


def test_text_is_not_written_as_a_formula(tmp_path):
    write_table(tmp_path / "t.csv", {"=name": ["=1+1", "@x", "-a", "-1.5e-3", 'a,"b"']})
    with (tmp_path / "t.csv").open() as file:
        cells = [cell for (cell,) in csv.reader(file)]
    assert cells == ["'=name", "'=1+1", "'@x", "'-a", "-1.5e-3", 'a,"b"']


def test_workbook_cells_are_read_as_displayed(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the study"])
    sheet = book.create_sheet()
    for row in (
        ["Our study"],
        [],
        [None, " File ", "id", "kl", "date"],
        [None, "a.ply", 7, 2.0, datetime(2020, 1, 2)],
        [],
        [None, "b.ply", "008", 1.5],
    ):
        sheet.append(row)
    sheet["C4"].number_format = "000"
    book.save(tmp_path / "t.XLSX")
    assert read_table(tmp_path / "t.XLSX") == {
        "File": ["a.ply", "b.ply"],
        "id": ["007", "008"],
        "kl": ["2", "1.5"],
        "date": ["2020-01-02", ""],
    }
    (tmp_path / "t.XLSX").write_bytes((tmp_path / "t.XLSX").read_bytes()[:-99])
    with pytest.raises(gj.InputError, match="corrupt"):
        read_table(tmp_path / "t.XLSX")


@settings(max_examples=100)
@given(
    st.lists(st.text('ab ,;\t"\né0', max_size=6).map(str.strip), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_text_round_trips_with_any_separator(tmp_path, notes, separator):
    notes = [f"x{note}" for note in notes]
    with (tmp_path / "t.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["file", "note"], *(["a.ply", note] for note in notes)]
        csv.writer(file, delimiter=separator).writerows(rows)
    assert read_table(tmp_path / "t.csv")["note"] == notes


def test_first_sheet_with_files_is_read(tmp_path):
    book = openpyxl.Workbook()
    sheets = {
        "legend": [["file", "the name of the mesh"], ["id", "the patient"]],
        "subjects": [["file", "id"], ["a.ply", 7, None, "check this one"]],
        "excluded": [["file", "id", "reason"], ["b.ply", 8, "moved"]],
    }
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book["subjects"]["B2"].number_format = "000;@"
    book.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx").items() >= {"file": ["a.ply"], "id": ["007"]}.items()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["Müller", "ÉÈ", "±×", "°±²–€", "charset=cp1252 é"])
def test_read_table_decodes_excel_encodings(tmp_path, encoding, name):
    (tmp_path / "t.txt").write_text(f"file\tname\r\na.ply\t{name}\r\n", encoding, newline="")
    assert read_table(tmp_path / "t.txt") == {"file": ["a.ply"], "name": [name]}


def test_escaped_labels_round_trip(tmp_path):
    labels = ["+/+", "-/-", "=1", "@a", "'+/-", "'a", "-", "-5%", "-1.5"]
    columns = {"file": ["a.ply"] * len(labels), "+genotype": labels}
    write_table(tmp_path / "t.csv", columns)
    assert read_table(tmp_path / "t.csv") == columns


def test_merged_cells_give_their_value_to_every_row(tmp_path):
    book = openpyxl.Workbook()
    for row in (
        ["Our study"],
        ["file", "Clinical", None, "note"],
        [None, "group", "age"],
        ["a.ply", "control", 61, "x"],
        ["b.ply"],
        ["c.ply", "OA", 70],
    ):
        book.active.append(row)
    for cell_range in "A1:E1", "A2:A3", "B2:C2", "D2:E3", "B4:B5", "D4:E6":
        book.active.merge_cells(cell_range)
    book.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx") == {
        "file": ["a.ply", "b.ply", "c.ply"],
        "group": ["control", "control", "OA"],
        "age": ["61", "", "70"],
        "note": ["x", "x", "x"],
    }


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.swproj", "t.tps"])
def test_byte_limit_is_applied_before_reading(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(4_100_000_000)  # sparse
    with pytest.raises(gj.InputError, match="the limit is 4,000,000,000"):
        gj.read_cohort(tmp_path / name)


def test_row_limits_are_applied_before_parsing(tmp_path, monkeypatch):
    (tmp_path / "t.csv").write_text("file\n" + "a.ply\n" * 1_000_300)
    (tmp_path / "a.particles").write_text("1 2\n" * 10_000_300)
    monkeypatch.setattr(subjects, "read_table", None)
    with pytest.raises(gj.InputError, match="over 1,000,000 subjects"):
        gj.read_cohort(tmp_path / "t.csv")
    with pytest.raises(gj.InputError, match="over 10,000,000 lines"):
        sheets.read_text(tmp_path / "a.particles")
