"""Detection of a table column that identifies persons and has repeated values."""

import re
import shlex
from collections import Counter
from collections.abc import Collection

import numpy as np

from geomjax._core.values import compute_label_key
from geomjax.errors import InputError
from geomjax.io.cohort.subjects import Subjects
from geomjax.pipelines.common.labels import find_unknown

_PERSON = (
    "animal|cadaver|case|child|dog|donor|horse|individual|indiv|ind|mouse|participant|patient|pat|"
    "person|pig|proband|pt|rabbit|rat|sheep|specimen|subject|subj|sub|volunteer"
)
_IDENTIFIER = "code|id|identifier|key|name|no|nr|num|number|uid|uuid"
# Names are matched without separators: patient_id, PatientID and "Patient No." are all alike.
_PERSON_NAME = re.compile(
    rf"({_IDENTIFIER})?({_PERSON})({_IDENTIFIER})?|.*({_PERSON})({_IDENTIFIER})|[eipr]?id|mrn|pn(o|r|um)"
)
_IDENTIFIER_WORD = re.compile(_IDENTIFIER)
_OTHER_ENTITY = re.compile(
    r"age|batch|cent(er|re)|class|clinic|cohort|country|date|day|device|diagnos|dose|genus|"
    r"grade|group|level|tooth|vertebra|"
    r"hospital|icd|label|locality|month|observer|operator|population|postal|protocol|rater|reader|"
    r"region|scanner|session|site|species|stage|surgeon|taxon|time|treatment|visit|week|year|zip"
)
_IDENTIFIER_VALUE = re.compile(r"[^\W\d_]+[ _-]?\d[\w-]*|0\d{2,}|\d{6,}")  # P07, 007, 9001234
_MIN_DISTINCT_VALUES = 5  # with fewer, a column without a person's name is a category
_MAX_BALANCED_ROWS = 4  # per value; more suggest a factor such as a time point
_MAX_ROWS_PER_VALUE = 16  # on average, as for two sides at eight visits


def check_independent_rows(subjects: Subjects, category_columns: Collection[str | None]) -> None:
    """Raise if a column looks like a person's identifier and repeats, but is not constant.

    `category_columns` have another stated meaning, such as the group or the stratum.
    """
    excluded = {
        compute_label_key(n) for n in (*category_columns, *subjects.file_columns.values()) if n
    }
    for name, cells in subjects.columns.items():
        if compute_label_key(name) in excluded:
            continue
        counts = Counter(np.array(cells)[~find_unknown(cells)].tolist())
        if 1 < len(counts) < counts.total() and _is_identifier(name, counts):
            [(value, count)] = counts.most_common(1)
            raise InputError(
                f"The column '{name}' looks like a person's identifier, and '{value}' occurs in "
                f"{count} rows. Folds and p-values are invalid if such rows count as independent. "
                f"Pass --person {shlex.quote(name)}, or --independent-rows if every row is "
                "another person."
            )


def _is_identifier(name: str, counts: Counter[str]) -> bool:
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    if _PERSON_NAME.fullmatch("".join(words)):
        return len(counts) > 2 or "".join(words) not in ("case", "patient", "child")  # a 0/1 flag
    if len(counts) < max(_MIN_DISTINCT_VALUES, counts.total() / _MAX_ROWS_PER_VALUE):
        return False
    if any(_OTHER_ENTITY.match(word) for word in words):
        return False
    # Every integer occurs equally often only by design, as with both sides of each person.
    is_balanced = len(set(counts.values())) == 1 and len(counts) >= 2 * _MIN_DISTINCT_VALUES
    if is_balanced and max(counts.values()) <= _MAX_BALANCED_ROWS and "".join(counts).isdecimal():
        return True
    return any(map(_IDENTIFIER_WORD.fullmatch, words)) or all(
        map(_IDENTIFIER_VALUE.fullmatch, counts)
    )
