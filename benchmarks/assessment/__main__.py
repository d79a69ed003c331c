"""Report how often the verdict, and the stated error of the sky, are right."""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import skyaffiliate as sa

from .. import pairs
from ..common import check_target, exit_with_status
from ..real_data.observations import OBSERVATIONS_BY_NAME
from .run import MAX_CORRECT_ERROR, assess_other_programs, run_real, run_simulated

KINDS = "cube", "fibres", "nod", "slit"
MAX_ERROR_RATIO = 1.5  # between the stated and the true sky error


def report_faults(outcomes, other_verdicts):
    counts, missed = Counter(), Counter()
    for outcome in outcomes:
        counts.update(outcome.spoiled.keys())
        missed.update(name for name, verdict in outcome.spoiled.items() if verdict == "good")
    print(f"other programs: {other_verdicts}")
    counts["other programs"] = len(other_verdicts)
    missed["other programs"] = list(other_verdicts.values()).count("good")
    for name, count in counts.items():
        print(f"{name}: {count - missed[name]} of {count} are not good")
    check_target(
        "wrong results that are not good", 1 - missed.total() / counts.total(), min_value=0.98
    )


def report_simulated(outcomes):
    passed = [outcome for outcome in outcomes if outcome.has_passed]
    correct = [outcome for outcome in passed if outcome.true_error < MAX_CORRECT_ERROR]
    for outcome in correct:
        if outcome.verdict != "good":
            print(f"{outcome.name}: {outcome.verdict}. {outcome.reason}")
    fraction = np.mean([outcome.verdict == "good" for outcome in passed])
    print(f"good, of the {len(passed)} that pass with any error: {fraction:.2f}")
    fraction = np.mean([outcome.verdict == "good" for outcome in correct])
    check_target(f"good, of {len(correct)} correct results", fraction, min_value=0.95)
    ratios = np.array([outcome.stated_error / outcome.true_error for outcome in outcomes])
    print(f"stated over true sky error, 5, 50, 95 %: {np.quantile(ratios, [0.05, 0.5, 0.95])}")
    fraction = np.mean((ratios < MAX_ERROR_RATIO) & (ratios > 1 / MAX_ERROR_RATIO))
    check_target(f"stated sky error within a factor of {MAX_ERROR_RATIO}", fraction, min_value=0.9)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=13_000)
    parser.add_argument("--count", type=int, default=30, help="exposures of each kind")
    parser.add_argument("--spoiled", type=int, default=10, help="of those, how many to spoil")
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.count)
    jobs = [(kind, seed, seed in seeds[: args.spoiled]) for kind in KINDS for seed in seeds]
    with ProcessPoolExecutor() as pool:
        simulated = list(filter(None, pool.map(run_simulated, *zip(*jobs, strict=True))))
        report_simulated(simulated)
        real = list(pool.map(run_real, OBSERVATIONS_BY_NAME, range(args.first_seed, sys.maxsize)))
        for outcome in real:
            print(f"{outcome.name}: {outcome.verdict}. {outcome.reason}", flush=True)
        report_faults(simulated + real, assess_other_programs(pool, seeds[:8]))

    real_pairs = [pairs.read_pair(name) for name in pairs.PAIRS]
    real_pairs += [pair for name, pair in pairs.generate_held_out_pairs() if "X-sh" in name]
    verdicts = [
        sa.subtract_sky(pair.science, offset_sky=pair.reference, full_output=True).verdict
        for pair in real_pairs
    ]
    check_target(f"bad, of {len(verdicts)} real pairs of skies", verdicts.count("bad"), max_value=0)
    time_ratios = [outcome.time_ratio for outcome in simulated + real]
    print(f"time of the assessment over the run's, largest: {max(time_ratios):.2f}")
    check_target(
        "time of the assessment over the run's, median", np.median(time_ratios), max_value=0.1
    )
    exit_with_status()


if __name__ == "__main__":
    main()
