"""The suite's results for the reference commit: this suite's code with that commit's package."""

import ast
import hashlib
import inspect
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import skyaffiliate as sa

from .. import real, real_slits
from ..common import REFERENCE_COMMIT, extract_commit
from .runner import generate_results

SUITE_DIRECTORY = Path(__file__).resolve().parent
PRESENTATION_MODULES = {"__main__.py", "images.py", "report.py"}  # they change no figure


def compute_source_digest():
    """Return a hash of the code that determines the figures, without comments and formatting."""
    paths = sorted(SUITE_DIRECTORY.glob("*.py"))
    sources = [path.read_text() for path in paths if path.name not in PRESENTATION_MODULES]
    sources += map(inspect.getsource, [real_slits.subtract_quadratic, real_slits.flag_sky_lines])
    parts = [ast.dump(ast.parse(source)) for source in sources]
    parts += [str(rows.tolist()) for rows in (*real_slits.SLITS.values(), real.SPRAT_OBJECTS)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def read_cache(cache_path):
    """Return the cached results by case, or none if the suite's source has changed."""
    cache = json.loads(cache_path.read_text()) if cache_path.exists() else {}
    return cache["cases"] if cache.get("digest") == compute_source_digest() else {}


def extend_cache(cache_path, case_keys, job_count):
    """Run the cases with the package that this process imported, and save after each one."""
    if not Path(sa.__file__).is_relative_to(cache_path.parent):
        raise RuntimeError(f"Imported {sa.__file__}; expected a package in {cache_path.parent}")
    cache = {"digest": compute_source_digest(), "cases": read_cache(cache_path)}
    cases = [tuple(key.split("/")) for key in case_keys]
    for key, results in zip(case_keys, generate_results(cases, job_count), strict=True):
        cache["cases"][key] = results
        temporary_path = cache_path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(cache))
        temporary_path.replace(cache_path)


def load_reference_results(cases, job_count=1):
    """Return the results of all runs of ``cases``. They are computed once, and cached."""
    directory = extract_commit(REFERENCE_COMMIT).resolve()
    cache_path = directory / "real_data.json"
    case_keys = ["/".join(case) for case in cases]
    cached_cases = read_cache(cache_path)
    if missing_keys := [key for key in case_keys if key not in cached_cases]:
        print(f"Running {len(missing_keys)} cases for commit {REFERENCE_COMMIT}", flush=True)
        # The commit's own benchmarks would shadow these, so its package gets a directory alone.
        package_directory = directory / "package_only"
        shutil.copytree(
            directory / "skyaffiliate", package_directory / "skyaffiliate", dirs_exist_ok=True
        )
        search_path = os.pathsep.join(map(str, [package_directory, SUITE_DIRECTORY.parents[1]]))
        subprocess.run(
            [sys.executable, "-P", "-m", __spec__.name, cache_path, str(job_count), *missing_keys],
            env=os.environ | {"PYTHONPATH": search_path},
            check=True,
        )
        cached_cases = read_cache(cache_path)
    return {name: result for key in case_keys for name, result in cached_cases[key].items()}


if __name__ == "__main__":
    extend_cache(Path(sys.argv[1]), case_keys=sys.argv[3:], job_count=int(sys.argv[2]))
