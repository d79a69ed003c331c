"""The arguments of every command."""

import argparse
import glob
import os
import re
from typing import Any, NoReturn

from ..version import __version__
from .terminal import escape_text

# The class behind each --method, and its preset.
METHODS = {
    "zap": ("ZAPSkySubtractor", None),
    "soto2016": ("ZAPSkySubtractor", "soto2016"),
    "zap2": ("ZAPSkySubtractor", "zap2"),
    "nmf": ("NMFSkySubtractor", None),
    "zhang2016": ("NMFSkySubtractor", "zhang2016"),
    "pca": ("PCASkySubtractor", None),
    "bspline": ("BSplineSkySubtractor", None),
    "template": ("TemplateSkySubtractor", None),
    "median": ("MedianSkySubtractor", None),
}
_TO = r"\s*(?:[-:\u2010-\u2015\u2212]|\.\.)\s*"
_UNIT = r"\s*((?:[^\W\d]\w*)?)"
_NUMBER = r"(\d+(?:\.\d+)?(?:[eE]\+?\d+)?|\d+\.(?!\.))"
MAX_FIBRE_COUNT = 10**6


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {escape_text(message)} (see --help)\n")


class _ExpandPatterns(argparse.Action):
    """Expands patterns such as ``*.fits``, which the shells of Windows leave to the program."""

    def __call__(self, _: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        paths = []
        for value in values:
            matches = [] if os.path.exists(value) else sorted(glob.glob(value))
            paths.extend(matches or [value])
        setattr(namespace, self.dest, paths)


def parse_index_ranges(text: str) -> list[int]:
    """Parse whole numbers and inclusive ranges, such as ``0,5,10-12``."""
    indices: list[int] = []
    for item in re.split(r"[,;\s]+", re.sub(_TO, "-", text.strip().strip("[],;"))):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", item)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < MAX_FIBRE_COUNT:
            raise argparse.ArgumentTypeError(
                f"expected whole numbers or ranges such as 0,5,10-12, not {item!r}"
            )
        if len(indices) > MAX_FIBRE_COUNT:
            raise argparse.ArgumentTypeError(f"expected at most {MAX_FIBRE_COUNT} numbers")
        indices += range(int(match[1]), int(match[2] or match[1]) + 1)
    return indices


def parse_sky_rows(text: str) -> list[int] | str:
    """Parse ``auto``, or `numbers`."""
    return "auto" if text.strip().lower() == "auto" else parse_index_ranges(text)


def parse_wavelength_ranges(text: str) -> list[tuple[float, float, str]]:
    """Parse wavelength ranges, such as ``6550:6580,715-720nm``."""
    intervals = []
    for item in re.split(r"[,;]", text.strip().strip(",;")):
        match = re.fullmatch(f"{_NUMBER}{_UNIT}{_TO}{_NUMBER}{_UNIT}", item.strip())
        if not match or (match[2] and match[2] != match[4]):
            raise argparse.ArgumentTypeError(
                f"expected a range such as 6550:6580 or 655:658nm, not {item.strip()!r}"
            )
        intervals.append((float(match[1]), float(match[3]), match[4] or "Angstrom"))
    return intervals


def _add_inputs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what is known about the field").add_argument
    add(
        "--mask",
        metavar="FILE",
        help="sources: a FITS image (positive on a source), a DS9 .reg file or a catalogue",
    )
    add(
        "--sky-fibres",
        "--sky-fibers",
        type=parse_sky_rows,
        metavar="LIST",
        help="rows with sky, counted from 0: 0,5,10-12; or 'auto' to find them",
    )
    add(
        "--throughput",
        metavar="FILE",
        help="a fibre flat: a FITS image of the data's shape, or one value a fibre",
    )
    add(
        "--offset-sky",
        action="append",
        metavar="FILE",
        help="a blank exposure to learn from; repeat for several",
    )
    add(
        "--offset-scale",
        type=float,
        metavar="FACTOR",
        help="brings the offset's continuum to the data's (default: from the exposure times)",
    )
    add(
        "--lines-only",
        action="store_true",
        help="remove the airglow lines and leave every continuum; needs no blank sky",
    )
    add(
        "--protect",
        type=parse_wavelength_ranges,
        action="extend",
        metavar="LOW:HIGH",
        help="source lines to keep out of fits, in Angstrom or with a unit: 6550:6580,715:720nm",
    )
    add(
        "--sky-state",
        choices=("present", "subtracted"),
        help="whether the sky is still in the data (default: the data shows it)",
    )
    _add_layout(parser)


def _add_layout(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("where the file's structure is not enough").add_argument
    add("--hdu", help="the extension with the flux: a number, a name, or NAME,EXTVER")
    add("--uncertainty-hdu", metavar="HDU", help="the one with the uncertainty, or 'none'")
    add("--uncertainty-file", metavar="FILE", help="another file with the uncertainty")
    add("--uncertainty-type", choices=("variance", "sigma", "ivar"))
    add("--mask-hdu", metavar="HDU", help="the one with the quality flags, or 'none'")
    add("--wavelength-hdu", metavar="HDU", help="the one with the wavelengths, or 'none'")
    add("--wavelength-unit", metavar="UNIT", help="Angstrom, nm, um or m")
    parser.add_argument("--ncpu", type=int, metavar="N", help="threads to use (default: all cores)")
    parser.add_argument("--overwrite", action="store_true", help="replace output files that exist")


def _add_subtract(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        action=_ExpandPatterns,
        metavar="IN",
        help="FITS cubes, frames or spectra",
    )
    output_group = parser.add_mutually_exclusive_group(required=True)
    output_group.add_argument("-o", "--output", "--outcube", metavar="OUT", help="the cleaned file")
    output_group.add_argument(
        "--output-dir", metavar="DIR", help="clean every IN into DIR, skipping those that are done"
    )
    method_group = parser.add_mutually_exclusive_group()
    method_group.add_argument(
        "--method", choices=METHODS, help="default: zap for a cube, template for fibres"
    )
    method_group.add_argument(
        "--model", metavar="FILE", help="apply a saved model instead of fitting one"
    )
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="with --output-dir, run on a Dask cluster"
    )
    parser.add_argument(
        "--joint",
        action="store_true",
        help="with --output-dir, clean exposures of one field together",
    )
    parser.add_argument(
        "--as-fibres",
        "--as-fibers",
        action="store_true",
        help="with --output-dir, clean files of one fibre each as the fibres of one frame",
    )
    parser.add_argument("--stack", metavar="FILE", help="with --joint, also write their stack")
    parser.add_argument(
        "--no-auto-mask", action="store_true", help="take all outside --mask as sky"
    )
    parser.add_argument(
        "--uncertainty",
        type=str.lower,
        choices=("auto",),
        help="measure the variance of a file that has none, and add it as an extension",
    )
    _add_inputs(parser)
    add = parser.add_argument_group("further outputs, for one input").add_argument
    add("--report", metavar="FILE", help="an HTML page of diagnostics")
    add("--save-model", metavar="FILE", help="the sky model")
    add("--skycube", metavar="FILE", help="the sky that was subtracted")
    add("--varcurve", metavar="FILE", help="a table of the variance that each component explains")
    add = parser.add_argument_group("options of the ZAP methods, as zap spells them").add_argument
    add(
        "--nevals",
        type=parse_index_ranges,
        metavar="N[,N...]",
        help="components, for all segments or each",
    )
    add("--zlevel", choices=("mean", "median", "sigclip", "none"), help="the zero level")
    add(
        "--cftype",
        choices=("blocks", "weight", "median", "fit", "none"),
        help="the continuum filter",
    )
    add("--cfwidthSVD", type=int, metavar="N", help="running median width, for the eigenspectra")
    add("--cfwidthSP", type=int, metavar="N", help="running median width, for fitting them")
    add(
        "--no-clean", action="store_true", help="do not fill NaNs from their neighbours for the fit"
    )


def build_parser() -> argparse.ArgumentParser:
    """Return the parser."""
    parser = _Parser(
        prog="skyaffiliate", description="Remove the night sky from cubes and fibre spectra."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text[0].upper() + text[1:] + ".")

    _add_subtract(add_command("subtract", "write a file's spectra without the sky"))
    assess = add_command("assess", "judge any program's sky subtraction, from its input and output")
    assess.add_argument("input", metavar="IN", help="the file before the subtraction")
    assess.add_argument("clean", metavar="CLEAN", help="the file after it")
    assess.add_argument("--clean-hdu", metavar="HDU", help="CLEAN's flux (default: as --hdu)")
    assess.add_argument("--report", metavar="FILE", help="an HTML page of diagnostics")
    _add_layout(assess)
    compare = add_command(
        "compare", "try several methods on a file: what they leave, and what they take"
    )
    compare.add_argument("input", metavar="IN")
    compare.add_argument(
        "--methods", nargs="+", choices=METHODS, metavar="METHOD", help=", ".join(METHODS)
    )
    compare.add_argument(
        "--line", type=float, metavar="ANGSTROM", help="inject here (default: on strong sky lines)"
    )
    compare.add_argument("-o", "--output", metavar="FILE", help="also save the table, as ECSV")
    _add_inputs(compare)
    demo = add_command("demo", "clean a simulated exposure, and score it against the truth")
    add = demo.add_mutually_exclusive_group().add_argument
    add("--fibres", "--fibers", action="store_true", help="a fibre frame instead of a cube")
    add("--slit", action="store_true", help="a long slit with curved lines instead of a cube")
    demo.add_argument(
        "-o", "--output", metavar="FILE", help="the picture (default: skyaffiliate-demo.png)"
    )
    demo.add_argument("--overwrite", action="store_true", help="replace the picture if it exists")
    return parser
