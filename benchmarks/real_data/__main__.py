"""Run every real observation in SKYAFFILIATE_DATA, beside a baseline and the reference commit."""

import argparse
import fnmatch
import json
import os
from pathlib import Path

from ..common import REFERENCE_COMMIT, check_target, exit_with_status
from . import report
from .metrics import list_failures
from .observations import OBSERVATIONS_BY_NAME
from .reference import load_reference_results
from .runner import generate_results
from .variants import VARIANTS, WHOLE


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_data", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        default=["*"],
        metavar="NAME",
        help=f"names or glob patterns of observations: {', '.join(OBSERVATIONS_BY_NAME)}",
    )
    parser.add_argument("--whole-only", action="store_true", help="skip crops, flips and subsets")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="number of processes")
    parser.add_argument("--json", type=Path, metavar="PATH", help="write all figures to PATH")
    parser.add_argument(
        "--images", type=Path, metavar="DIRECTORY", help="draw each whole-file run as a PNG"
    )
    arguments = parser.parse_args()
    if not Path(os.environ.get("SKYAFFILIATE_DATA", ""), "slits").is_dir():
        parser.error("set SKYAFFILIATE_DATA to the data directory, which contains slits/")
    if arguments.jobs < 1:
        parser.error(f"--jobs must be at least 1; got {arguments.jobs}")
    for pattern in arguments.only:
        if not fnmatch.filter(OBSERVATIONS_BY_NAME, pattern):
            parser.error(f"--only {pattern} matches none of {', '.join(OBSERVATIONS_BY_NAME)}")
    return arguments


def run_suite(arguments):
    cases = [
        (name, variant)
        for name in OBSERVATIONS_BY_NAME
        if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.only)
        for variant in ([WHOLE] if arguments.whole_only else VARIANTS)
    ]
    if arguments.images is not None:
        arguments.images.mkdir(parents=True, exist_ok=True)
    references = load_reference_results(cases, arguments.jobs)

    results = {}
    report.print_header()
    for case_results in generate_results(cases, arguments.jobs, arguments.images):
        for run_name, result in case_results.items():
            report.print_run(run_name, result, references[run_name])
            results[run_name] = result | {"failures": list_failures(result)}
    if arguments.json is not None:
        document = {"results": results, "reference": references}
        arguments.json.write_text(json.dumps(document, indent=1))

    regressions = report.list_regressions(results, references)
    for regression in regressions:
        print(f"Worse than {REFERENCE_COMMIT}: {regression}")
    report.print_geometric_means(results, references)
    pass_count = report.count_passes(results)
    print(f"{pass_count}|{report.count_passes(references)} of {len(results)} runs pass")
    check_target("runs that pass", pass_count, min_value=len(results))
    check_target(f"figures worse than {REFERENCE_COMMIT}", len(regressions), max_value=0)


if __name__ == "__main__":
    run_suite(parse_arguments())
    exit_with_status()
