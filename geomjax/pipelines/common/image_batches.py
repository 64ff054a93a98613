"""Segmentation of a table's images in batches, which are sharded and checkpointed."""

import base64
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from geomjax.batching import distributed
from geomjax.errors import InputError
from geomjax.events import ProgressEvent, emit_event
from geomjax.images import Image
from geomjax.io.cohort.image_subjects import IMAGE_COLUMN, FileColumn
from geomjax.io.cohort.reader import parse_sides
from geomjax.io.cohort.subjects import Subjects
from geomjax.io.formats.columns import FILE_EXTENSION
from geomjax.io.images import ImageGrid, read_image_with_grid, write_mask
from geomjax.pipelines.common.checkpoint import Checkpoint, CheckpointStore
from geomjax.pipelines.common.given_landmarks import GivenLandmarks
from geomjax.pipelines.common.mirroring import reflect_image
from geomjax.pipelines.common.provenance import compute_digest
from geomjax.segmentation import Segmentation, Segmenter

BATCH_SIZE = 64  # images per process in one checkpoint
_PREFETCH_COUNT = 4  # images that are read ahead


class PackedMask(NamedTuple):
    """A compressed label image with the grid of its input, as JSON values."""

    content: str
    shape: Sequence[int]
    dtype: str
    grid: Sequence[Any]

    @classmethod
    def pack(cls, mask: Image, grid: ImageGrid) -> PackedMask:
        voxels = np.asarray(mask.voxels)
        voxels = np.ascontiguousarray(voxels, np.min_scalar_type(int(voxels.max())))
        content = base64.b64encode(zlib.compress(voxels.data, 1)).decode()
        return cls(content, voxels.shape, voxels.dtype.name, grid)

    @property
    def extension(self) -> str:
        return ImageGrid(*self.grid).extension

    def unpack(self) -> np.ndarray:
        content = zlib.decompress(base64.b64decode(self.content))
        return np.frombuffer(content, self.dtype).reshape(self.shape)

    def write(self, path: Path) -> None:
        write_mask(path, self.unpack(), ImageGrid(*self.grid))


class ImageResult(NamedTuple):
    """One row's result besides its vertices, as JSON values. A poor fit has an `error` too."""

    row: int
    error: str | None
    digest: str = ""
    metrics: dict[str, float] = {}  # noqa: RUF012
    mask: Sequence[Any] | None = None


class _Input(NamedTuple):
    row: int
    image: Image
    grid: ImageGrid
    landmarks: np.ndarray | None
    digest: str


class ImageBatches:
    """The images of `subjects`. Left ones are mirrored, and so are their results.

    Attributes:
        is_left: Whether each row is mirrored.
    """

    def __init__(
        self, subjects: Subjects, segmenter: Segmenter, side: str | None, landmarks: str | None
    ):
        self._subjects, self._segmenter = subjects, segmenter
        self._images = FileColumn(subjects, IMAGE_COLUMN)
        self.is_left, self._side_errors = parse_sides(subjects, side)
        template = segmenter.template
        self._landmarks = (
            None if landmarks is None else GivenLandmarks(subjects, landmarks, template)
        )

    def list_files(self) -> list[Path]:
        """Return the files that the table names, in any column."""
        columns = (FileColumn(self._subjects, name) for name in self._subjects.columns)
        return [
            path
            for x in columns
            if any(map(FILE_EXTENSION.search, x.cells))
            for path in x.list_files()
        ]

    def load_image(self, row: int) -> Image:
        return self._read_row(row).image

    def segment_rows(
        self, checkpoints: CheckpointStore
    ) -> Iterator[tuple[ImageResult, np.ndarray]]:
        """Yield each row's result in order, with (V, d) vertices that are NaN if it has none."""
        size = BATCH_SIZE * jax.process_count()
        for rows in batched(range(len(self._subjects)), size, strict=False):
            name = compute_digest(*map(self._describe_files, rows))
            (report, [vertices]), is_resumed = checkpoints.load_or_compute(
                np.array(rows), name, partial(self._segment_batch, rows)
            )
            emit_event(ProgressEvent(len(rows) if is_resumed else 0))
            yield from zip((ImageResult(*x) for x in report["results"]), vertices, strict=True)

    def _describe_files(self, row: int) -> list[tuple[int, int]]:
        """Return the sizes and the modification times, so that a changed file is read again."""
        with suppress(InputError, OSError):
            path = self._images.get_path(row)
            paths = sorted(path.iterdir()) if path.is_dir() else [path]
            paths += self._landmarks.list_files(row) if self._landmarks else []
            return [(x.st_size, x.st_mtime_ns) for x in map(Path.stat, filter(Path.exists, paths))]
        return []

    def _segment_batch(self, rows: tuple[int, ...]) -> Checkpoint:
        vertices = np.zeros((len(rows), *self._segmenter.template.vertices.shape))
        local_rows, results = rows[jax.process_index() :: jax.process_count()], []
        for result, shape in self._segment_local_rows(local_rows):
            results.append(result)
            vertices[result.row - rows[0]] = shape
            emit_event(ProgressEvent(len(rows) / len(local_rows)))
        if jax.process_count() > 1:
            results = [x for shard in distributed.all_gather(results) for x in shard]
            vertices = distributed.merge_disjoint(vertices)
        return {"results": sorted(results, key=lambda result: result[0])}, [vertices]

    def _segment_local_rows(self, rows: Sequence[int]) -> Iterator[tuple[ImageResult, Any]]:
        """Only the images that are being segmented or prefetched are in memory."""
        pending, failures = deque[tuple[int, ImageGrid, str]](), list[ImageResult]()
        landmarks = deque[np.ndarray | None]()

        def generate_inputs(pool: ThreadPoolExecutor) -> Iterator[Image]:
            for item in pool.map(self._try_read_row, rows, buffersize=_PREFETCH_COUNT):
                if isinstance(item, ImageResult):
                    failures.append(item)
                else:
                    pending.append((item.row, item.grid, item.digest))
                    landmarks.append(item.landmarks)
                    yield item.image

        def generate_landmarks() -> Iterator[np.ndarray | None]:
            while landmarks:  # each entry is appended before its image is yielded
                yield landmarks.popleft()

        with ThreadPoolExecutor(_PREFETCH_COUNT) as pool:
            for result in self._segmenter.segment_all(generate_inputs(pool), generate_landmarks()):
                yield self._describe_result(*pending.popleft(), result), result.vertices
        yield from ((failure, np.nan) for failure in failures)

    def _describe_result(
        self, row: int, grid: ImageGrid, digest: str, result: Segmentation
    ) -> ImageResult:
        error = result.cause and f"{self._subjects.names[row]} cannot be segmented: {result.cause}."
        mask = None if result.mask is None else PackedMask.pack(result.mask, grid)
        metrics = {name: float(value) for name, value in result.metrics.items()}
        return ImageResult(row, error, digest, metrics, mask)

    def _try_read_row(self, row: int) -> _Input | ImageResult:
        try:
            return self._read_row(row)
        except InputError as error:
            return ImageResult(row, str(error))

    def _read_row(self, row: int) -> _Input:
        if row in self._side_errors:
            raise InputError(self._side_errors[row])
        image, grid = read_image_with_grid(self._images.get_path(row))
        landmarks = self._landmarks.load_row(row) if self._landmarks else None
        digest = compute_digest(image.voxels, image.affine, landmarks)
        if self.is_left[row]:
            image = reflect_image(image)
            if landmarks is not None:
                landmarks[:, 0] *= -1
        return _Input(row, image, grid, landmarks, digest)
