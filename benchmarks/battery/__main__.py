"""Run the battery. Seeds below 1000 are for development; figures are published from 9000 up."""

import argparse
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import skyaffiliate as sa

from ..common import REFERENCE_COMMIT, check_target, exit_with_status
from . import files
from .hazards import HAZARDS
from .judge import judge_seed
from .reference import load_reference_results

MAX_SHALLOW_DEPTH = 10


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(values)))) if len(values) else np.nan


def run_kind(kind, seeds, min_pass_rate, verbose):
    """Judge the exposures of one kind, report their targets, and return their judgements."""
    with ProcessPoolExecutor() as pool:
        judgements = list(pool.map(partial(judge_seed, kind), seeds))
    faults, verdicts = Counter(), Counter()
    for seed, judgement in zip(seeds, judgements, strict=True):
        figures = judgement.figures
        faults.update(judgement.faults)
        if "verdict" in figures and judgement.faults != ["false warning"]:
            verdicts[not judgement.faults, figures["verdict"] == "good"] += 1
        if judgement.faults or verbose:
            shown = {k: v if isinstance(v, str) else round(v, 3) for k, v in figures.items()}
            outcome = ", ".join(judgement.faults) or "passed"
            outcome += " (the oracle fails too)" * bool(judgement.oracle_faults)
            print(f"{kind} {seed}: {outcome} | {judgement.label} | {shown}", flush=True)
    kept = [item.figures["kept"] for item in judgements if "kept" in item.figures]
    failures = [item for item in judgements if item.faults]
    print(f"{kind}: {dict(faults)}; faint line kept {np.median(kept):.3f}, least {min(kept):.3f}")
    oracle_failure_count = sum(bool(item.oracle_faults) for item in failures)
    print(f"{kind}: the oracle fails {oracle_failure_count} of the {len(failures)} that fail")
    oracle_pass_rate = np.mean([not item.oracle_faults for item in judgements])
    print(f"{kind}: the oracle passes {oracle_pass_rate:.2f}")
    check_target(f"{kind} that pass", 1 - len(failures) / len(seeds), min_value=min_pass_rate)
    failed, fine = (verdicts[passed, True] + verdicts[passed, False] for passed in (False, True))
    check_target(f"{kind} called good, of {failed} that fail", verdicts[False, True], max_value=0)
    check_target(
        f"{kind} called good, share of those that pass", verdicts[True, True] / fine, min_value=0.9
    )
    check_target(f"{kind} refused without cause", faults["refused"], max_value=0)
    check_target(
        f"{kind} clearly worse than the median", faults["worse than the median"], max_value=0
    )
    check_target(
        f"{kind} with a false warning", faults["false warning"] / len(seeds), max_value=0.0199
    )
    return judgements


def compare_errors(label, pairs):
    """Report the sky error over the reference commit's and over the oracle's; return the first.

    ``pairs`` holds each exposure's judgement and its result at the reference commit.
    """
    over_reference, over_oracle, reference_over_oracle = [], [], []
    for judgement, reference in pairs:
        error, reference_error = judgement.figures.get("error"), reference["figures"].get("error")
        if error and reference_error:
            over_reference.append(error / reference_error)
            if oracle_error := judgement.oracle_figures.get("error"):
                over_oracle.append(error / oracle_error)
                reference_over_oracle.append(reference_error / oracle_error)
    ratio = compute_geometric_mean(over_reference)
    print(
        f"{label}, {len(over_reference)} exposures: sky error over {REFERENCE_COMMIT}'s "
        f"{ratio:.3f}, over the oracle's {compute_geometric_mean(over_oracle):.2f} "
        f"({REFERENCE_COMMIT}: {compute_geometric_mean(reference_over_oracle):.2f})"
    )
    return ratio


def compare_with_reference(pairs_by_kind):
    """Report the targets that are relative to the reference commit."""
    for kind, pairs in pairs_by_kind.items():
        pass_rate = np.mean([not reference["faults"] for _, reference in pairs])
        faults = Counter(fault for _, reference in pairs for fault in reference["faults"])
        print(f"{kind} at {REFERENCE_COMMIT}: {pass_rate:.3f} pass; {dict(faults)}")
    for is_deep, max_ratio in (False, 0.95), (True, 0.6):
        label = f"depth {'over' if is_deep else 'up to'} {MAX_SHALLOW_DEPTH}"
        selected = []
        for kind, pairs in pairs_by_kind.items():
            of_kind = [pair for pair in pairs if (pair[0].depth > MAX_SHALLOW_DEPTH) == is_deep]
            compare_errors(f"{kind}, {label}", of_kind)
            selected += of_kind
        ratio = compare_errors(f"all, {label}", selected)
        check_target(f"sky error over {REFERENCE_COMMIT}'s, {label}", ratio, max_value=max_ratio)
    pairs = [pair for pairs in pairs_by_kind.values() for pair in pairs]
    loss_count = sum("faint line" in judgement.faults for judgement, _ in pairs)
    reference_count = sum("faint line" in reference["faults"] for _, reference in pairs)
    check_target(
        f"exposures that keep under 95 % of the faint line ({reference_count} at the reference)",
        loss_count,
        max_value=reference_count / 2,
    )


def run_real_files(seeds):
    changes = []
    for label, change in files.measure_abell_crops(seeds):
        changes.append(abs(change))
        if not abs(change) < 0.05:
            print(f"Abell 478 [{label}]: flux changed by {change:.3f}")
    print(f"Abell 478: largest change of flux {np.nanmax(changes):.3f}")
    check_target(
        "crops of Abell 478 refused or changed by 5 %",
        np.sum(~(np.array(changes) < 0.05)),
        max_value=0,
    )
    if directory := os.environ.get("SKYAFFILIATE_DATA"):
        path = Path(directory) / "cubes/kmos_gum43_K.fits.gz"
        measured = files.measure_kmos(
            path, sa.subtract_sky(sa.read(path)).data.unmasked_data[:].value
        )
        check_target("KMOS: OH residual left", measured["oh"], max_value=0.6)
        check_target("KMOS: change of the star off OH", measured["star"], max_value=0.02)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=9000)
    for name, count in (
        ("cubes", 200),
        ("fibres", 100),
        ("nods", 100),
        ("slits", 100),
        ("crops", 200),
        ("hazards", 30),
    ):
        parser.add_argument(f"--{name}", type=int, default=count)
    parser.add_argument("--verbose", action="store_true", help="list those that pass too")
    args = parser.parse_args()
    pairs_by_kind = {}
    for kind, count, min_pass_rate in (
        ("cube", args.cubes, 0.95),
        ("fibres", args.fibres, 0.9),
        ("nod", args.nods, 0.95),
        ("slit", args.slits, 0.9),
    ):
        if count:
            seeds = range(args.first_seed, args.first_seed + count)
            judgements = run_kind(kind, seeds, min_pass_rate, args.verbose)
            references = load_reference_results(kind, seeds).values()
            pairs_by_kind[kind] = list(zip(judgements, references, strict=True))
    if pairs_by_kind:
        compare_with_reference(pairs_by_kind)
    for kind in HAZARDS if args.hazards else ():
        run_kind(kind, range(args.first_seed, args.first_seed + args.hazards), 0.9, args.verbose)
    if args.crops:
        run_real_files(range(args.first_seed, args.first_seed + args.crops))
    exit_with_status()


if __name__ == "__main__":
    main()
