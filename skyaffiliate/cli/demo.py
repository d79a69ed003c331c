"""``skyaffiliate demo``."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from matplotlib.figure import Figure

from .. import simulate
from ..diagnostics import plot_spectrum, score
from ..exceptions import SkySubtractionError
from ..io.output import check_output, write_atomically
from ..subtractors import MedianSkySubtractor, get_default_subtractor

LABELS = {
    "blank": "Sky error, blank spaxels (sigma)",
    "under_sources": "Sky error, under sources (sigma)",
    "aperture": "Sky error, 5x5 apertures (sigma)",
    "on_lines": "Sky error, on sky lines (sigma)",
    "between_lines": "Sky error, between lines (sigma)",
    "bright_bias": "Flux error of bright lines (%)",
}
SCENES: dict[str, Callable[[], simulate.Scene]] = {
    "cube": partial(simulate.muse_like, (60, 75)),
    "fibre frame": simulate.lamost_like,
    "long slit": partial(simulate.long_slit, peak=60, curvature=2),
}


def _choose_picture_name(args: Namespace) -> str:
    """Return the user's name, or a default that replaces no earlier picture."""
    names = (f"skyaffiliate-demo{f'-{i}' if i > 1 else ''}.png" for i in count(1))
    return args.output or next(name for name in names if args.overwrite or not Path(name).exists())


def run_command(args: Namespace) -> int:
    """Clean a simulated exposure, print its scores and save a picture."""
    name, figure = _choose_picture_name(args), Figure((10, 5.5), layout="constrained")
    file_format = check_output(name, args.overwrite).suffix[1:].lower()
    if file_format not in ("png", "pdf", "svg"):
        raise SkySubtractionError(f"The picture's name must end in .png, .pdf or .svg; got {name}.")
    scene_name = "long slit" if args.slit else "fibre frame" if args.fibres else "cube"
    scene = SCENES[scene_name]()
    methods = MedianSkySubtractor(), get_default_subtractor(scene.data)
    results = [method.run(scene.data, is_sky=scene.is_sky) for method in methods]
    scores = [score(scene, result.clean) for result in results]

    print(f"Simulated {scene_name} of shape {scene.flux.shape}, scored against truth:")
    print(
        " " * 34 + "".join(f"{type(m).__name__.removesuffix('SkySubtractor'):>10}" for m in methods)
    )
    for key in filter(scores[0].__contains__, LABELS):
        print(
            f"{LABELS[key]:<34}"
            + "".join(f"{s[key] * (100 if 'bias' in key else 1):10.2f}" for s in scores)
        )

    # A faint line on a sky line shows both what is removed and what is kept.
    faint = [line for line in scene.lines if line.kind == "faint"] or scene.lines
    if scene_name != "cube":
        line = min(faint, key=lambda line: line.flux)
    else:
        # The most isolated one, so that no brighter source sets the scale.
        peak = scene.source.max(axis=0)
        line = max(faint, key=lambda line: line.flux / peak[line.region[1:]].sum())
    centre = [(part.start + part.stop) // 2 for part in line.region if isinstance(part, slice)]
    position = {"cube": centre[1:], "long slit": centre[0]}.get(scene_name, line.region[0])
    axes = figure.subplots(2, sharex=True, sharey=True)
    for ax, result, title in zip(
        axes, results, ["Before: median sky subtracted", "After: skyaffiliate"], strict=True
    ):
        plot_spectrum(result, position, ax=ax, radius=2, before=False)
        ax.set_title(title, loc="left")
        ax.label_outer()
        line_wavelength = scene.wavelength[centre[-1 if args.slit else 0]]
        ax.annotate(
            "source line",
            (line_wavelength, 0.8),
            (0, 14),
            xycoords=("data", "axes fraction"),
            textcoords="offset points",
            ha="center",
            arrowprops={"arrowstyle": "->"},
        )
    with write_atomically(name, args.overwrite) as temporary_path:
        figure.savefig(temporary_path, format=file_format, dpi=110)
    print(f"Saved {name}")
    return 0
