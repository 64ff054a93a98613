"""Interpretation of a table cell as a missing value, a number or a label."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

import numpy as np

PLAIN_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
MISSING_CODES = 999, -999, 9999, -9999, 99999, -99999
SPREADSHEET_ERROR = re.compile(r"(?i)#[a-z/0]+[!?]|#n/a|#nv")

_COLUMN_CODES = *MISSING_CODES, 99, -99  # the last two are ordinary coordinates
_MISSING_TEXT = re.compile(
    r"[.?*_]*|[-–—]+|n[./]?a\.?|[+-]?nan|nat|<na>|#n/a|#nv|\\n|[(<]?(null|missing|blank)[)>]?"
    r"|none|nil|unk(nown)?|undefined|n[./][dk]\.?|k\.a\.|na_(character|real|integer)_|no data"
    r"|missing (value|data)|not (available|applicable|known|recorded|reported|done|assessed)"
)
_BINARY_LABELS = re.compile(r"y|yes|n|no|t|true|false|f|female|m|male|l|left|r|right")
_MIN_CODE_RATIO = 10  # minimum ratio of a missing-value code to the other magnitudes
_MIN_GROUPING_RATIO = 4  # column maximum / decimal reading, above which 1,042 may be 1042

_ASCII_SYMBOLS = str.maketrans("−–－＋．，％\u00a0\u202f\u2009’", "---+.,%   '")
_NOT_PLAIN = re.compile(r"[^0-9eE+.-]")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_NUMBER_BY_MARK = {
    mark: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}(?P<group>[{group} '])(\d{{2,3}}(?P=group))*\d{{3}})"
        rf"([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


class AmbiguousNumberError(ValueError):
    """The cell at `index` can be read as two different numbers."""

    def __init__(self, index: int, message: str):
        super().__init__(message)
        self.index = index


class NumberContext(NamedTuple):
    """Evidence about number notation from the rest of a file.

    Attributes:
        separator: The character between cells, or "" in a workbook.
        decimal_marks: The marks that its unambiguous numbers use.
    """

    separator: str = ","
    decimal_marks: Collection[str] = ()


def compute_label_key(text: str) -> str:
    """Return a key that is equal for labels that differ in case, spacing, or as 2 and 2.0."""
    words = unicodedata.normalize("NFKC", text).casefold().split()
    return re.sub(r"^([+-]?\d+)[.,]0+$", r"\1", " ".join(words))


def normalise_category(text: str) -> str:
    """Return one spelling of a group or stratum, in which equal numbers are equal. 02 is not 2."""
    key = compute_label_key(text)
    if re.match(r"0\d", key) or (number := _standardise_number(key)) is None:
        return key
    with suppress(InvalidOperation):  # the exponent is out of range
        sign, digits, exponent = Decimal(number).as_tuple()
        assert isinstance(exponent, int)
        significand = "".join(map(str, digits)).rstrip("0")
        exponent += len(digits) - len(significand)
        if not significand:
            return "0"
        if abs(exponent) < 100:
            return f"{Decimal(f'{"-" * sign}{significand}e{exponent}'):f}"
    return key


def normalise_identifier(text: str) -> str:
    """Return one spelling of an identifier. 1E5 and 1.10 are codes, but 1E+05 is a number."""
    key = compute_label_key(text)
    return normalise_category(key) if re.fullmatch(r"\d([.,]\d+)?e[+-]\d\d", key) else key


def is_missing(cell: str) -> bool:
    """Whether a cell is empty, or holds text that programs and people write for no value."""
    return bool(_MISSING_TEXT.fullmatch(compute_label_key(cell)))


def find_missing(cells: Iterable[str], *, numeric_codes: bool = True) -> np.ndarray:
    """Return the mask of a column's missing values.

    The other cells decide what is ambiguous: "None" is a grade beside "Mild", "-" is a label beside
    "+", and 999 is a code only far outside the other numbers.
    """
    cells = list(cells)
    distinct = set(cells)
    missing = {cell for cell in distinct if is_missing(cell) or SPREADSHEET_ERROR.fullmatch(cell)}
    present = {cell: compute_label_key(cell) for cell in distinct - missing}
    words = [key for key in present.values() if not is_number(key)]
    if not all(map(_BINARY_LABELS.fullmatch, words)):
        missing = {cell for cell in missing if compute_label_key(cell) not in ("none", "nil")}
    if any(word.startswith("+") for word in words):
        missing = {cell for cell in missing if not re.fullmatch("[-–—]+", cell)}
    if numeric_codes:
        texts = {cell: text for cell in present if (text := _standardise_number(cell))}
        numbers = np.array([*texts.values()], float)
        is_code = find_missing_codes(numbers, _COLUMN_CODES)
        if words and np.isin(numbers, _COLUMN_CODES).all():  # as in yes, no, -999
            is_code = (numbers < 0) | all(map(_BINARY_LABELS.fullmatch, words))
        missing |= {cell for cell, flag in zip(texts, is_code.tolist(), strict=True) if flag}
    return np.array([cell in missing for cell in cells], bool)


def find_missing_codes(numbers: np.ndarray, codes: Sequence[int] = MISSING_CODES) -> np.ndarray:
    """Return the mask of codes such as -999 that the other numbers show to be no measurement."""
    is_code = np.isin(numbers, codes)
    others = numbers[~is_code & np.isfinite(numbers)]
    if not is_code.any() or not others.size:
        return np.zeros(numbers.shape, bool)
    is_distant = np.abs(numbers) > _MIN_CODE_RATIO * np.abs(others).max()
    return is_code & (is_distant | ((numbers < 0) & (others.min() >= 0)))


def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    return _standardise_number(cell) is not None


def parse_numbers(cells: Sequence[str], context: NumberContext | None = None) -> np.ndarray:
    """Return the numbers of one column, with NaN for any other text. 56% is 56.

    Raises:
        AmbiguousNumberError: If neither the column nor `context` determines a cell's value.
    """
    context = context or NumberContext()
    if has_plain_notation(cells, context):
        with suppress(ValueError):
            return np.array(cells, float)
    texts = standardise_numbers(cells, context)
    numbers = np.array([text or "nan" for text in texts], float)
    is_percentage = np.array([cell.endswith(("%", "％")) for cell in cells], bool)
    others = np.where(is_percentage, np.nan, np.abs(numbers))
    if (np.abs(numbers[is_percentage]) > 1).any() and (others > 0).any() and not (others > 1).any():
        index = int(np.argmax(others > 0))
        raise AmbiguousNumberError(
            index,
            f"'{cells[index]}' is among percentages, and may be a fraction or a percentage; write "
            "all of them with % or all without",
        )
    return numbers


def has_plain_notation(cells: Sequence[str], context: NumberContext) -> bool:
    """Whether any numbers in `cells` are already written as `float` reads them."""
    has_decimal_point = context.separator != ";" and "," not in context.decimal_marks
    return has_decimal_point and not _NOT_PLAIN.search("".join(cells))


def standardise_numbers(cells: Sequence[str], context: NumberContext) -> list[str | None]:
    """Return each number with a decimal point and no thousands separator, or None for text."""
    texts = [*map(_standardise_number, cells)]
    ambiguous = {
        index: match[1]
        for index, cell in enumerate(cells)
        if (match := _AMBIGUOUS.fullmatch(_clean_number(cell)))
    }
    if not ambiguous:
        return texts
    others = [index for index, text in enumerate(texts) if text and index not in ambiguous]
    max_other = max((abs(float(texts[index] or 0)) for index in others), default=0)
    column_marks = find_decimal_marks(cells)
    for mark in sorted(set(ambiguous.values())):
        indices = [index for index, cell_mark in ambiguous.items() if cell_mark == mark]
        typical = np.median([abs(float(texts[index] or 0)) for index in indices])
        is_large = max_other >= 100 and max_other > _MIN_GROUPING_RATIO * typical
        if mark not in column_marks and any(mark in _clean_number(cells[i]) for i in others):
            is_decimal: bool | None = False  # as in 1,234.5 or 1,234,567
        else:
            is_decimal = _is_decimal_mark(mark, column_marks, context, bool(is_large))
        if is_decimal is None:
            decimal = texts[indices[0]] or ""
            raise AmbiguousNumberError(
                indices[0],
                f"'{cells[indices[0]]}' may be {decimal} or {decimal.replace('.', '')}; write the "
                "numbers with a decimal point and without thousands separators",
            )
        for index in () if is_decimal else indices:
            texts[index] = (texts[index] or "").replace(".", "")
    return texts


def find_decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks of the cells that are a number with only one of the two."""
    marks: set[str] = set()
    for cell in set(cells):
        if "." in marks and PLAIN_NUMBER.fullmatch(cell):
            continue
        if "." in (text := _clean_number(cell)) or "," in text:
            valid = [mark for mark, pattern in _NUMBER_BY_MARK.items() if pattern.fullmatch(text)]
            marks.update(valid if len(valid) == 1 else ())
    return marks


def _is_decimal_mark(
    mark: str, column_marks: set[str], context: NumberContext, is_large: bool
) -> bool | None:
    """Decide what the mark in 1,042 or 1.042 is, or return None if the evidence is insufficient.

    `is_large` says that the column's other numbers are of the magnitude of 1042.
    """
    marks = column_marks | set(context.decimal_marks)
    if mark == ".":
        if "." in column_marks:
            return True
        if context.separator in ("", ","):  # workbooks and comma-separated files use a point
            return None if is_large and marks == {","} else True
        if "," in column_marks or marks == {","}:
            return False if is_large else None
        return None if is_large and context.separator == ";" and not marks else True
    if "," in column_marks:
        return None if "." in column_marks else True
    if is_large:
        return None if "," in marks else False
    if marks:
        return None if column_marks or len(marks) > 1 else "," in marks
    return True if context.separator in (";", " ") else None


def _clean_number(cell: str) -> str:
    return cell.translate(_ASCII_SYMBOLS).strip().removesuffix("%").rstrip()


def _standardise_number(cell: str) -> str | None:
    """Return the text that `float` reads. The mark of an ambiguous number is taken as decimal."""
    if PLAIN_NUMBER.fullmatch(cell):
        return cell
    text = _clean_number(cell)
    if _AMBIGUOUS.fullmatch(text):
        return text.replace(",", ".")
    for mark, pattern in _NUMBER_BY_MARK.items():
        if match := pattern.fullmatch(text):
            return text.replace(match["group"] or " ", "").replace(mark, ".")
    return None


def normalise_labels(labels: Sequence[object]) -> list[Any]:
    """Return labels from Python with None for missing ones, and one spelling for equal numbers."""
    texts = [label for label in labels if isinstance(label, str)]
    is_absent = dict(zip(texts, find_missing(texts), strict=True))
    spellings: dict[str, str] = {}

    def normalise_label(label: object) -> object:
        if not isinstance(label, str):
            return label if label == label else None  # NaN differs from itself
        if is_absent[label]:
            return None
        return spellings.setdefault(normalise_category(label), label) if is_number(label) else label

    return [*map(normalise_label, labels)]


def natural_sort_key(text: str) -> tuple[list[int | str], str]:
    """Return a sort key that puts s2 before s10."""
    parts = re.split(r"(\d+)", text.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], text
