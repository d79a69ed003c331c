"""Drawing and HTML pages, as the reports of a result and of an assessment share them."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from .display import format_html_table

WAVELENGTH_LABEL = r"Wavelength ($\mathrm{\AA}$)"
BEFORE_COLOUR, AFTER_COLOUR, ACCENT_COLOUR = "#e69f00", "#0060a8", "#d55e00"
MAX_IMAGE_SIZE = 600  # columns or rows of an image of spectra; about what a screen shows
SIGMA_RANGE = 8  # of an image in units of the noise
PANEL_SIZE, PANEL_DPI = (4.2, 3.1), 190  # inches; 10-point text has 13 pixels if the panel has 400

GRADE_COLOURS = {"good": "#009e73", "check": "#e69f00", "bad": "#d55e00"}
LEGEND = """<p><strong>good</strong>: no fault was found. <strong>check</strong>: the result may be
wrong, so look at the place that the reason names. <strong>bad</strong>: it is wrong; do not use it
as it is. A warning that starts with <em>Serious</em> makes the verdict bad, one with <em>Check</em>
makes it check, and one with <em>Minor</em> needs no action.</p>"""
PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title>
<style>body{{font:15px/1.4 sans-serif;max-width:1400px;margin:1.5em auto;padding:0 1em;
overflow-wrap:anywhere}}
main{{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(400px,100%),1fr));gap:1.5em;
margin:1.5em 0}} figure{{margin:0}} img{{width:100%}} th{{white-space:nowrap}}
.verdict{{border-left:8px solid {colour};padding:0.4em 0.8em;font-size:1.2em}}</style>
</head><body><h1>{title}</h1>
<p class="verdict"><strong>Verdict: {grade}.</strong> {reason}</p>
{legend}{summary}<main>{panels}</main>{appendix}</body></html>
"""


def render_png(figure: Any, dpi: float = 110) -> bytes:
    """Return a figure as a PNG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def draw_map(ax: Any, image: np.ndarray, label: str, **options: Any) -> None:
    """Draw an image of a cube's field, with a colour bar."""
    artist = ax.imshow(image, origin="lower", interpolation="nearest", **options)
    ax.figure.colorbar(artist, ax=ax, label=label, shrink=0.85)
    if not hasattr(ax, "coords"):
        ax.set(xlabel="x (spaxel)", ylabel="y (spaxel)")
        return
    width, height = np.hypot(*ax.wcs.pixel_scale_matrix)
    ax.set_aspect(height / width)
    for coordinate in list(ax.coords)[:2]:
        coordinate.set_ticks(number=3)
        coordinate.set_ticklabel(size="small", exclude_overlapping=True)
        name = coordinate.default_label.removeprefix("pos.eq.")
        coordinate.set_axislabel(name.replace("ra", "RA").replace("dec", "Dec"))


def draw_spectra(
    ax: Any,
    values: np.ndarray,
    *,
    wavelength: np.ndarray,
    index: np.ndarray,
    label: str,
    **options: Any,
) -> None:
    """Draw the (spectra, channels) ``values`` of the spectra ``index`` as an image.

    A screen has fewer pixels than there are channels, so each shows its most extreme one.
    """
    step = max(values.shape[1] // MAX_IMAGE_SIZE, 1)
    column_count = values.shape[1] // step
    groups = np.nan_to_num(values[:, : column_count * step]).reshape(len(values), -1, step)
    image = np.take_along_axis(groups, np.abs(groups).argmax(axis=2)[..., None], 2)[..., 0]
    centres = wavelength[step // 2 :: step][:column_count]
    margin = np.diff(index).mean() / 2 if index.size > 1 else 0.5
    rows = np.linspace(index[0] - margin, index[-1] + margin, index.size + 1)
    columns = np.interp(np.arange(column_count + 1) - 0.5, np.arange(column_count), centres)
    options = options or {"cmap": "RdBu_r", "vmin": -SIGMA_RANGE, "vmax": SIGMA_RANGE}
    artist = ax.pcolormesh(columns, rows, image, rasterized=True, **options)
    ax.figure.colorbar(artist, ax=ax, label=label)
    ax.set_xlabel(WAVELENGTH_LABEL)


@dataclass(frozen=True)
class Panel:
    """A picture of a report. ``draw`` takes ``ax``, which has the WCS ``projection``."""

    title: str
    caption: str
    draw: Callable[..., Any]
    projection: Any = None

    def format_html(self) -> str:
        """Draw the picture, and return it with its caption."""
        figure = Figure(PANEL_SIZE, layout="constrained")
        self.draw(ax=figure.add_subplot(projection=self.projection))
        title, content = escape(self.title), base64.b64encode(render_png(figure, PANEL_DPI))
        return (
            f'<figure><img alt="{title}" src="data:image/png;base64,{content.decode()}">'
            f"<figcaption><strong>{title}.</strong> {escape(self.caption)}</figcaption></figure>"
        )


def format_page(
    *,
    title: str,
    grade: str,
    reason: str,
    notes: Sequence[str],
    summary: Mapping[str, str],
    panels: Sequence[Panel],
    appendix: Mapping[str, Mapping[str, Any]],
) -> str:
    """Return a self-contained HTML page; ``appendix`` holds tables by title."""
    rows = {name: text for name, text in summary.items() if name != "Verdict"}
    return PAGE.format(
        title=escape(title),
        colour=GRADE_COLOURS[grade],
        grade=grade,
        reason=escape(reason),
        legend=LEGEND,
        summary=format_html_table("Summary", rows, notes),
        panels="\n".join(panel.format_html() for panel in panels),
        appendix="".join(format_html_table(name, table) for name, table in appendix.items()),
    )
