"""The battery's figures for the reference commit, from that commit's own code."""

import json
import subprocess
import sys

from ..common import REFERENCE_COMMIT, extract_commit

SCRIPT = """
import json, sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from benchmarks.battery.judge import judge

kind, seeds = sys.argv[1], list(map(int, sys.argv[2:]))
with ProcessPoolExecutor() as pool:
    results = pool.map(partial(judge, kind), seeds)
    print(json.dumps({seed: {"figures": r[1], "faults": r[2]} for seed, r in zip(seeds, results)}))
"""


def load_reference_results(kind, seeds):
    """Return the ``figures`` and ``faults`` of each seed. They are computed once, and cached."""
    directory = extract_commit(REFERENCE_COMMIT)
    cache_path = directory / f"battery_{kind}.json"
    results = json.loads(cache_path.read_text()) if cache_path.exists() else {}
    if missing_seeds := [str(seed) for seed in seeds if str(seed) not in results]:
        command = [sys.executable, "-c", SCRIPT, kind, *missing_seeds]
        results |= json.loads(subprocess.check_output(command, cwd=directory))
        cache_path.write_text(json.dumps(results))
    return {seed: results[str(seed)] for seed in seeds}
