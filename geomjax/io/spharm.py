"""Reading spherical harmonic expansions."""

from pathlib import Path

from geomjax.descriptors.spharm import Spharm
from geomjax.errors import InputError
from geomjax.io.atomic import PathLike
from geomjax.io.formats.spharm_pdm import read_coefficients
from geomjax.io.meshes import create_read_error


def read_spharm(path: PathLike) -> Spharm:
    """Read a `.coef` file of SPHARM-PDM. `read_mesh` returns the sampled surface of such a file.

    Args:
        path: The file.

    Returns:
        The same surface over the same sphere, with its coefficients in the orthonormal basis of
        `Spharm`. They therefore differ from the file's in order, sign and scale.

    Raises:
        InputError: If the file is missing or invalid.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("shape.coef").write_text("{ 4,{0, 0, 0},{0, 0, 1},{2, 0, 0},{0, 3, 0}}")
        >>> gj.io.read_spharm("shape.coef").degree
        1
    """
    try:
        return Spharm(read_coefficients(Path(path)))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error
    except ValueError as error:
        raise create_read_error(Path(path), str(error)) from error
