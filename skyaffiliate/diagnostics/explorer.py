"""A notebook widget for browsing a result."""

from functools import lru_cache
from typing import Any

import numpy as np
lazy from ipywidgets import VBox
lazy from matplotlib.figure import Figure

from ..core.plotting import ACCENT_COLOUR, WAVELENGTH_LABEL, render_png
from ..exceptions import SkySubtractionError
from ..subtractors import SkyResult
from .plots import draw_white_light, plot_spectrum
from .views import find_worst_position, read_view, select_aperture

COMPONENT_HINT = (
    "To keep {0} components, use <code>result.with_components({0})</code> from here on, as in "
    "<code>result.with_components({0}).clean</code>. The slider does not change "
    "<code>result</code>."
)
MIN_DIFFERENCE_RANGE = 3  # sigma; a smaller difference should look small


class _Explorer:
    """The controls, the clickable white-light image, and the picture of one spectrum."""

    def __init__(self, result: SkyResult, widgets: Any, event_class: Any) -> None:
        def create_slider(name: str, value: int, maximum: int) -> Any:
            return widgets.IntSlider(
                value, min=0, max=maximum, description=name, continuous_update=False
            )

        shape, model = result.source_mask.shape, result.model
        self.wavelength = result._field.spectra.wavelength
        names = ("y", "x") if len(shape) == 2 else (result._subtraction.spectrum_noun.capitalize(),)
        self.position_sliders = [
            create_slider(name, value, size - 1)
            for name, value, size in zip(names, find_worst_position(result), shape, strict=True)
        ]
        low, high = int(self.wavelength[0]), int(self.wavelength[-1]) + 1
        self.range_slider = widgets.IntRangeSlider(
            value=[low, high], min=low, max=high, description="Angstrom", continuous_update=False
        )
        self.range_slider.layout.width = "26em"
        controls = [*self.position_sliders, self.range_slider]
        self.fitted_count = max(model.segment_counts)
        self.count_slider = create_slider("Components", self.fitted_count, self.fitted_count)
        self.count_slider.style.description_width = "initial"
        if (segment := model.learned.values.get("segment")) is not None:
            stored_counts = np.bincount(segment, minlength=len(model.segment_counts))
            self.count_slider.max = max(self.fitted_count, stored_counts.min())
            controls.append(self.count_slider)
        self.get_result = lru_cache(4)(
            lambda count: result if count == self.fitted_count else result.with_components(count)
        )
        self.field_image, self.spectrum_image = (
            widgets.Image(format="png", layout={"width": width, "align_self": "flex-start"})
            for width in ("34%", "65%")
        )
        self.hint = widgets.HTML()
        self.click_event = event_class(source=self.field_image, watched_events=["click"])
        self.click_event.on_dom_event(self.handle_click)
        for control in controls:
            control.observe(self.redraw, "value")
        self.widget = widgets.VBox(
            [
                widgets.HBox(controls, layout={"flex_flow": "row wrap"}),
                widgets.HBox([self.field_image, self.spectrum_image]),
                self.hint,
            ]
        )
        self.is_updating = False
        self.to_data: Any = None  # from the pixels of the field's image
        self.redraw()

    def handle_click(self, click: dict[str, Any]) -> None:
        """Move to the spectrum under a click, which is given in the pixels of the image."""
        x, y = self.to_data.transform([click["dataX"], self.image_height - click["dataY"]])
        self.is_updating = True
        position = [y, x][-len(self.position_sliders) :]
        for slider, value in zip(self.position_sliders, position, strict=True):
            slider.value = round(value)
        self.is_updating = False
        self.redraw()

    def redraw(self, _: Any = None) -> None:
        """Draw both pictures anew."""
        if self.is_updating:
            return
        count = self.count_slider.value
        result = self.get_result(count)
        position = [slider.value for slider in self.position_sliders]
        self._draw_field(result, position)
        self.spectrum_image.value = render_png(self.draw_spectrum(result, position))
        self.hint.value = "" if count == self.fitted_count else COMPONENT_HINT.format(count)

    def _draw_field(self, result: SkyResult, position: list[int]) -> None:
        figure = Figure((4.4, 4), 110, layout="constrained")
        ax = figure.add_subplot()
        draw_white_light(result, ax)
        if len(position) == 2:
            ax.plot(position[1], position[0], "+", color=ACCENT_COLOUR, ms=12, mew=2)
        else:
            ax.axvline(position[0], color=ACCENT_COLOUR, lw=0.8)
        index = np.ravel_multi_index(position, result.source_mask.shape)
        residual = result.assessment.quality["residual"][index]
        ax.set_title(f"Residual {residual:.2f}; click to move", fontsize="medium")
        self.field_image.value = render_png(figure, figure.dpi)
        self.to_data, self.image_height = ax.transData.inverted().frozen(), figure.bbox.height

    def draw_spectrum(self, result: SkyResult, position: list[int]) -> Any:
        """Return a figure of the spectrum at ``position``, and of what the method changed in it."""
        figure = Figure((8.4, 4), layout="constrained")
        top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
        view = read_view(result, select_aperture(result, position, 0))
        plot_spectrum(result, position, ax=top, radius=0, before=False).set_xlabel("")
        difference = ((view.before - view.after) / view.noise)[0]
        bottom.plot(self.wavelength, difference, color=ACCENT_COLOUR, lw=0.6)
        title = f"{view.get_title('before')}, less the cleaned spectrum"
        bottom.set_title(title, fontsize="small", loc="left")
        bottom.set(xlabel=WAVELENGTH_LABEL, ylabel=r"$\sigma$")

        low, high = self.range_slider.value
        top.set_xlim(low, max(high, low + 1))
        is_visible = (self.wavelength >= low) & (self.wavelength <= high)
        limit = 1.1 * np.abs(np.nan_to_num(difference[is_visible])).max(initial=0)
        bottom.set_ylim(np.array([-1, 1]) * max(limit, MIN_DIFFERENCE_RANGE))
        flux = np.concatenate([line.get_ydata()[is_visible] for line in top.lines])
        if (flux := flux[np.isfinite(flux)]).size and (span := np.ptp(flux)):
            top.set_ylim(flux.min() - 0.05 * span, flux.max() + 0.2 * span)
        return figure


def explore(result: SkyResult) -> VBox:
    """Return a notebook widget that starts at the spectrum with the worst residual.

    A click on the white-light image, or a slider, chooses another. Further sliders set the range of
    wavelengths and the number of components; the sky is not learned again.

    Parameters
    ----------
    result : `~skyaffiliate.SkyResult`

    Returns
    -------
    ``ipywidgets.VBox``

    Raises
    ------
    SkySubtractionError
        If ``ipywidgets`` or ``ipyevents`` is missing.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> cube = sa.simulate.muse_like((16, 16), wavelength=range(7700, 8000)).data
    >>> result = sa.subtract_sky(cube, full_output=True)
    >>> widget = sa.diagnostics.explore(result)
    """
    try:
        import ipywidgets
        from ipyevents import Event
    except ImportError:
        raise SkySubtractionError(
            "explore() needs two more packages: pip install ipywidgets ipyevents."
        ) from None
    return _Explorer(result, ipywidgets, Event).widget
