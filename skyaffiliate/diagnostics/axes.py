"""What the plots share."""

import sys
from typing import Any

lazy import matplotlib.pyplot as plt
lazy from matplotlib.figure import Figure

from ..core.plotting import render_png
from ..core.units import parse_unit
from ..subtractors import SkyResult

MAX_INLINE_UNIT_LENGTH = 12  # characters; a longer unit gets a line of its own


def get_axes(ax: Any, size: tuple[float, float] = (9, 3.5), **options: Any) -> Any:
    """Return ``ax``, or else the axes of a new figure."""
    if ax is not None:
        return ax
    return plt.figure(figsize=size, layout="constrained").add_subplot(**options)


def get_projection(result: SkyResult) -> Any:
    """Return the celestial WCS of a cube, if it has one."""
    spectra = result._field.native
    return spectra.celestial() if spectra.is_cube and spectra.celestial else None


def get_field_axes(result: SkyResult, ax: Any) -> Any:
    """Return ``ax``, or else new axes for a value of each spectrum."""
    return get_axes(ax, (6, 4.5), projection=get_projection(result))


def format_flux_label(result: SkyResult, name: str = "Flux") -> str:
    """Return ``name`` with the data's unit."""
    if not (text := result._field.native.unit):
        return name
    unit = parse_unit(text)
    unit_label = text.replace("$", r"\$") if unit is None else unit.to_string("latex_inline")
    separator = "\n" if len(text) > MAX_INLINE_UNIT_LENGTH else " "
    return f"{name}{separator}({unit_label})"


def create_figure() -> Any:
    """Return a pyplot figure that a notebook shows once, whether or not a cell returns it."""

    class NotebookFigure(Figure):
        def _ipython_display_(self) -> None:
            from IPython.display import display

            display({"image/png": render_png(self), "text/plain": repr(self)}, raw=True)
            if "inline" in plt.get_backend():
                plt.close(self)

    figure_class = NotebookFigure if "ipykernel" in sys.modules else Figure
    return plt.figure(FigureClass=figure_class, layout="constrained")
