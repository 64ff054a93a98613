"""The `geomjax` command."""

from geomjax.cli.entry_point import main, run_process

__all__ = ["main", "run_process"]
