"""The segmenter and the options that `train-segmenter` saved in a directory."""

from dataclasses import dataclass
from pathlib import Path

from geomjax.errors import InputError
from geomjax.io.models import MODEL_FILE, SEGMENTER_FILE, load, read_header
from geomjax.pipelines.common.provenance import SHORT_DIGEST_LENGTH, hash_file
from geomjax.segmentation import Segmenter


@dataclass(frozen=True)
class SavedSegmenter:
    """`structures` have a column of files each. They are [""] for the single column `file`."""

    path: Path
    segmenter: Segmenter
    side_column: str | None
    structures: list[str]
    digest: str

    @classmethod
    def load(cls, source: Path) -> SavedSegmenter:
        """Load a directory, or a file from `geomjax.save`."""
        path = source / SEGMENTER_FILE if source.is_dir() else source
        if not path.is_file():
            cause = "holds a shape model" if (source / MODEL_FILE).exists() else "has no segmenter"
            raise InputError(f"{source} {cause}. Give a directory from `geomjax train-segmenter`.")
        if not isinstance(segmenter := load(path), Segmenter):
            raise InputError(
                f"{path} holds a {type(segmenter).__name__}, not a segmenter. Give a directory "
                "from `geomjax train-segmenter`."
            )
        notes, digest = read_header(path)["notes"], hash_file(path)[:SHORT_DIGEST_LENGTH]
        return cls(path, segmenter, notes.get("side_column"), notes.get("structures", [""]), digest)
