"""The entry points. They import JAX only once the arguments are valid."""

import gc
import sys
from collections.abc import Sequence

from geomjax.cli.arguments import parse_arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, or that of the process, and return the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    args = parse_arguments(argv)
    from geomjax.cli.commands import run_command

    return run_command(args, argv)


def run_process() -> int:
    """`main` for a process that runs nothing else, so that it can start and exit faster."""
    args = parse_arguments(argv := sys.argv[1:])
    from geomjax.cli import sources, startup

    with startup.speed_up_imports(getattr(args, "subjects", None)):
        source_digest = sources.compute_source_digest()
        from geomjax.cli.commands import run_command
    status = run_command(args, argv, source_digest)
    gc.freeze()  # the interpreter would collect all objects several times as it exits
    return status
