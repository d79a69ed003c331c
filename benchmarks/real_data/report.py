"""Print the results beside those of the reference commit."""

from statistics import geometric_mean

from .metrics import ERROR_FIGURES, KEPT_FIGURES, list_failures

MAXIMUM_REFERENCE_RATIO = 1.03  # for errors and counts
MAXIMUM_KEPT_LOSS = 0.03
REFUSAL_LENGTH = 110  # characters of the message that are printed
COLUMN_WIDTH = 14
NAME_WIDTH = 30
HEADINGS = {
    "line_residual": "lines",
    "line_residual_ratio": "/ baseline",
    "continuum_error": "continuum",
    "continuum_error_ratio": "/ baseline",
    "negative_count": "negative",
    "kept_faint_line": "kept: faint",
    "kept_bright_line": "bright",
    "kept_continuum": "continuum",
}


def compute_baseline_ratios(result):
    """Return each error of ``result`` over the baseline's."""
    return {
        f"{name}_ratio": result["figures"][name] / result["baseline"][name]
        for name in ERROR_FIGURES
        if name in result["figures"]
    }


def format_figure(result, name):
    value = (result["figures"] | compute_baseline_ratios(result)).get(name)
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.2f}"


def print_header():
    print("Each figure is followed by the reference commit's. Errors are in units of the noise.")
    headings = "".join(f"{heading:>{COLUMN_WIDTH}}" for heading in HEADINGS.values())
    print(f"{'run':<{NAME_WIDTH}}{headings}  baseline (negative): failed criteria")


def print_run(run_name, result, reference):
    cells = [f"{format_figure(result, name)}|{format_figure(reference, name)}" for name in HEADINGS]
    baseline = result["baseline"]
    print(
        f"{run_name:<{NAME_WIDTH}}{''.join(f' {cell:>{COLUMN_WIDTH - 1}}' for cell in cells)}"
        f"  {baseline['method']} ({baseline['negative_count']}):"
        f" {', '.join(list_failures(result)) or 'none'}",
        flush=True,
    )
    if result["refusal"] is not None:
        print(f"    {result['refusal'][:REFUSAL_LENGTH]}")
    if baseline["method"] == "input":
        print("    No blank spectra: sky errors are not measured, and the baseline is the input.")


def list_regressions(results, references):
    """Return a description of each figure that is worse than the reference's."""
    regressions = []
    for run_name, result in results.items():
        reference = references[run_name]
        if result["refusal"] is not None and reference["refusal"] is None:
            regressions.append(f"{run_name}: refused")
        for name in sorted(result["figures"].keys() & reference["figures"].keys()):
            value = result["figures"][name]
            reference_value = reference["figures"][name]
            if name in KEPT_FIGURES:
                is_acceptable = abs(value - 1) <= abs(reference_value - 1) + MAXIMUM_KEPT_LOSS
            else:
                is_acceptable = value <= MAXIMUM_REFERENCE_RATIO * reference_value
            if not is_acceptable:
                regressions.append(f"{run_name}: {name} {value:.4g}, was {reference_value:.4g}")
    return regressions


def count_passes(results):
    return sum(not list_failures(result) for result in results.values())


def print_geometric_means(results, references):
    """Print the mean ratios over the runs in which both versions have the figure."""
    for name in (*ERROR_FIGURES, "negative_count"):
        offset = 1 if name == "negative_count" else 0  # a count can be zero
        run_names = [
            run_name
            for run_name, result in results.items()
            if name in result["figures"] and name in references[run_name]["figures"]
        ]
        if not run_names:
            continue
        mean = geometric_mean(results[run]["figures"][name] + offset for run in run_names)
        reference = geometric_mean(references[run]["figures"][name] + offset for run in run_names)
        baseline = geometric_mean(results[run]["baseline"][name] + offset for run in run_names)
        print(
            f"Geometric mean of {name}{' + 1' * offset} in {len(run_names)} runs: "
            f"{mean / reference:.3f} of the reference's; "
            f"{mean / baseline:.3f}|{reference / baseline:.3f} of the baseline's"
        )
