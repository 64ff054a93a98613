"""A minimal job for tests of output handling, which child processes also import."""

from geomjax.cli.progress import ProgressDisplay
from geomjax.pipelines import CommandRun


def create_run(directory, command="job", force=False):
    return CommandRun(command, ProgressDisplay(silent=True), directory, force)


def commit_files(directory, names, text="new", command="job", force=False):
    with create_run(directory, command, force) as run:
        run.open_outputs(command)
        for name in names:
            run.add_file(name, create_writer(text))
        run.commit({})


def create_writer(text):
    return lambda path: path.write_text(text)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
