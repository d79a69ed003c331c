"""One HTML page about a result."""

from functools import partial

from ..assessment.plots import build_panels
from ..core.plotting import Panel, format_page
from ..io.fitsfile import PathLike
from ..io.output import check_output, write_atomically
from ..subtractors import SkyResult
from . import checks, plots
from .axes import get_projection
from .views import find_worst_position


def _build_mean_residual_panels(result: SkyResult) -> list[Panel]:
    """Return the mean spectrum before and after, with captions that say what it can hold."""
    title = "The blank spectra"
    before = "Spikes are what an earlier subtraction left of the sky lines."
    after = "Good is flat at zero, and wider only by the sky lines' noise."
    if result._field.overview.has_sky_lines:
        before = "Spikes are sky lines that differ between spectra."
    if result.source_mask.all():
        title = "All spectra"
        before += " No spectrum is blank, so the sources' own lines show too."
        after = "The sources' lines should be as they were before, and the sky's spikes gone."
    elif result._field.inputs.lines_only:
        after = "Only the airglow lines were removed, so good is the sky's smooth continuum."
    return [
        Panel(f"{title} {stage}", caption, partial(checks.plot_mean_residual, result, stage))
        for stage, caption in (("before", before), ("after", after))
    ]


def _build_result_panels(result: SkyResult, offset_option: str) -> list[Panel]:
    field = result._field
    source_caption = "Good marks every source, wings included, and leaves blank sky."
    if result.source_mask.all():
        source_caption = "Sources fill the field, so no spectrum was taken to be blank."
    flux_caption = "Good is near 1."
    if field.is_fitted_exposure and field.overview.state == "present":
        flux_caption += (
            f" A line that fills the field evenly is lost, unless {offset_option} is given."
        )
    position = find_worst_position(result)
    panels = [
        Panel("Sources", source_caption, partial(plots.plot_mask, result), get_projection(result)),
        *build_panels(result._subtraction, result.assessment.quality),
        Panel("Flux kept", flux_caption, partial(checks.plot_flux_kept, result)),
        *_build_mean_residual_panels(result),
        Panel(
            "The worst spectrum",
            "Good has no spike beyond the noise, apart from a source's lines.",
            partial(plots.plot_spectrum, result, position, radius=0, before=False),
        ),
    ]
    if result.model.variance_curves:
        caption = "Good has the circle where the curve has become flat."
        panels.append(Panel("Components", caption, partial(plots.plot_variance_curve, result)))
    return panels


def write_report(
    result: SkyResult, path: PathLike, *, overwrite: bool = False, options: str | None = None
) -> None:
    """Write the verdict, the summary and the plots as one self-contained page.

    Parameters
    ----------
    result : `~skyaffiliate.SkyResult`
    path : path-like
        Never one of the inputs.
    overwrite : bool
        Whether to replace an existing file.
    options : str, optional
        The options of the command that made the result, to be shown with its settings.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((16, 16), wavelength=range(7700, 8000)).data
    >>> result = sa.subtract_sky(cube, full_output=True)
    >>> sa.diagnostics.write_report(result, "report.html")
    """
    input_files = result._field.native.backing.files
    check_output(path, overwrite, *input_files)
    exposure = getattr(result._container, "exposure", None)
    command = {} if options is None else {"Command options": options or "none"}
    page = format_page(
        title="Sky subtraction" + (f" of {exposure.path.name}" if exposure else ""),
        grade=result.verdict,
        reason=result.verdict.reason,
        notes=result.notes,
        summary=(exposure._get_description() if exposure else {}) | command | result.summary(),
        panels=_build_result_panels(result, "offset_sky" if options is None else "--offset-sky"),
        appendix={
            "Figures": result.assessment.metrics,
            "Settings": result.model.subtractor.settings,
        },
    )
    with write_atomically(path, overwrite, *input_files) as temporary_path:
        temporary_path.write_text(page, "utf-8", "replace")
