"""Run geomjax's benchmarks and print the results as Markdown.

The geomjax under test is the one that Python imports, so PYTHONPATH can select another checkout.
The exit status is 1 if a case fails or a result is out of tolerance.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import harness


def parse_peer(text):
    name, _, python = text.partition("=")
    if name not in harness.PEERS:
        raise argparse.ArgumentTypeError(
            f"NAME must be one of {', '.join(harness.PEERS)}, got {name!r}"
        )
    # Workers have another working directory. Resolving links would leave a virtual environment.
    return name, os.path.abspath(python) if os.sep in python else python or sys.executable


def parse_count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def read_run(path):
    try:
        return json.loads(Path(path).read_text("utf-8"))
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def create_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(harness.SUITES)}")
    add("--case", default="", metavar="REGEX", help="run the cases whose id matches")
    add("--list", action="store_true", help="print the selected cases and their peers")
    add(
        "--peer",
        type=parse_peer,
        action="append",
        default=[],
        metavar="NAME[=PYTHON]",
        help=f"also time one of {', '.join(harness.PEERS)}, in that interpreter",
    )
    add("--rounds", type=parse_count, default=1, help="processes per case and library")
    add("--smoke", action="store_true", help="use the smallest inputs, to check that cases run")
    add(
        "--shapes",
        choices=["tibia", "femur"],
        default="tibia" if "GEOMJAX_DATA" in os.environ else "femur",
        help="deformations of distal_tibia.npz in GEOMJAX_DATA, or generated femurs",
    )
    add(
        "--subjects",
        type=parse_count,
        default=harness.Settings.subject_count,
        help="cohort size of the study and accelerator suites",
    )
    add(
        "--folds",
        type=int,
        choices=range(2, 40),
        default=harness.Settings.fold_count,
        metavar="N",
        help="folds of the hippocampi in the segmentation suite (default: %(default)s)",
    )
    add("--directory", type=Path, help="keep the generated input files here, for later runs")
    add("--save", type=Path, metavar="FILE", help="write the results as JSON")
    add("--load", type=read_run, metavar="FILE", help="report saved results and run nothing")
    add("--compare", type=read_run, metavar="FILE", help="print ratios to saved results")
    add("--threshold", type=float, default=1.25, help="ratio above which to flag a regression")
    return parser


def run_selected_cases(cases, args):
    shapes, subject_count = ("femur", 24) if args.smoke else (args.shapes, args.subjects)
    settings = harness.Settings(shapes, subject_count, args.smoke, args.folds)
    with tempfile.TemporaryDirectory() as temporary_directory:
        name = "smoke" if args.smoke else f"{shapes}-{subject_count}"
        directory = Path(args.directory or temporary_directory, name).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        for run in harness.run_cases(cases, dict(args.peer), directory, settings, args.rounds):
            if args.save:  # An interrupted run keeps its completed cases.
                args.save.parent.mkdir(parents=True, exist_ok=True)
                args.save.write_text(json.dumps(run, indent=1), "utf-8")
    return run


def select_cases(parser, args):
    unknown = set(args.suites) - harness.SUITES.keys()
    if unknown:
        parser.error(f"SUITE must be one of {', '.join(harness.SUITES)}, got {min(unknown)!r}")
    if not (args.suites or args.case or args.list or args.smoke):
        parser.error("give a SUITE or --case; --list prints all cases")
    cases = harness.select_cases(args.suites, args.case, args.smoke)
    if "GEOMJAX_DATA" not in os.environ and not args.list:
        if args.shapes == "tibia":
            parser.error("--shapes tibia requires GEOMJAX_DATA")
        for case in cases:
            if case.needs_data:
                print(f"Skipping {case.id}, which requires GEOMJAX_DATA.", file=sys.stderr)
        cases = [case for case in cases if not case.needs_data]
    if not cases:
        parser.error("no case is selected")
    return cases


def main(argv):
    harness.load_package("cases")
    harness.load_package("peers")
    parser = create_parser()
    args = parser.parse_args(argv)
    if args.list:
        for case in select_cases(parser, args):
            peers = [p.name for p in harness.PEERS.values() if p.find_implementation(case.name)]
            print(case.id, *peers)
        return 0
    run = args.load or run_selected_cases(select_cases(parser, args), args)
    print(harness.format_run(run))
    if args.compare:
        print("\n" + harness.format_comparison(args.compare, run, args.threshold))
    failures = harness.list_failures(run)
    for failure in failures:
        print(failure, file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        harness.run_worker(json.loads(sys.argv[2]))
    else:
        import jax

        # This process prepares inputs and float64 references. Only workers use an accelerator.
        jax.config.update("jax_platforms", "cpu")
        sys.exit(main(sys.argv[1:]))
