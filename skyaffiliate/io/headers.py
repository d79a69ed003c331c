"""Headers as files have them, made valid."""

import re
import unicodedata
from collections.abc import Sequence

from astropy.io import fits

from ..exceptions import SkySubtractionError, filter_library_warnings

Card = tuple[str, object, str]
RANGE_CARDS = "DATAMIN", "DATAMAX"
# A header may hold only printable ASCII. Accents are dropped, and tabs become spaces.
_PRINTABLE = bytes(
    max(unicodedata.normalize("NFD", chr(code)).encode("ascii", "replace")[0], 32)
    for code in range(256)
).replace(b"\x7f", b" ")
_WCS_NUMBER = re.compile(
    r"(CRVAL|CRPIX|CDELT|CROTA|LTV)\d|(CD|PC|PV|LTM)\d_\d+|COEFF[01]|DC-FLAG|DISPAXIS"
)


def _repair_card(card: fits.Card, image: str) -> fits.Card:
    try:
        _ = card.value
    except fits.VerifyError:
        start, _, rest = image.partition("=")
        value, _, comment = rest.partition(" /")
        try:
            card = fits.Card(start.strip(), value.strip(" '\""), comment.strip())
        except ValueError:
            card = fits.Card("COMMENT", image.strip())
    return card


def parse_header(raw: bytes) -> fits.Header:
    """Return a header in which every card can be read. An unquoted value becomes text."""
    text = raw.translate(_PRINTABLE).decode("ascii")
    images = re.findall(r".{80}(?:CONTINUE.{72})*", text)
    end = next((i for i, image in enumerate(images) if image[:8] == "END     "), len(images))
    with filter_library_warnings():
        return fits.Header(
            [_repair_card(fits.Card.fromstring(image), image) for image in images[:end]]
        )


def get_text(header: fits.Header, key: str) -> str:
    """Return a card's value as text; empty if it is absent or has none."""
    value = header.get(key)
    return "" if value is None else str(value).strip()


def convert_numeric_cards(header: fits.Header) -> fits.Header:
    """Return a copy in which the cards of the axes hold numbers, even if they were quoted."""
    header = header.copy()
    for key in set(filter(_WCS_NUMBER.fullmatch, header)):
        if isinstance(header[key], int | float):
            continue
        value = get_text(header, key)
        header.remove(key, remove_all=True)
        try:
            if value:
                header[key] = float(value.upper().replace("D", "E"))
        except ValueError:
            raise SkySubtractionError(f"The header's {key} is {value!r}, not a number.") from None
    return header


def add_cards(header: fits.Header, cards: Sequence[Card]) -> None:
    """Set the cards in ``header``; those of HISTORY are appended."""
    with filter_library_warnings():
        for key, value, comment in cards:
            header[key] = value if key == "HISTORY" else (value, comment)


def mark_as_processed(header: fits.Header, cards: Sequence[Card]) -> None:
    """Add ``cards`` to the header of an object with new values, and remove their stale range."""
    for key in RANGE_CARDS:
        header.remove(key, ignore_missing=True, remove_all=True)
    add_cards(header, cards)


def convert_to_extension(header: fits.Header) -> fits.Header:
    """Return the header of a tile-compressed image, which may be a primary's, as an extension's."""
    if "SIMPLE" not in header:
        return header
    header = header.copy()
    for key in "SIMPLE", "EXTEND", "PCOUNT", "GCOUNT":
        header.remove(key, ignore_missing=True)
    header.insert(0, ("XTENSION", "IMAGE"))
    header.set("PCOUNT", 0, after=f"NAXIS{header['NAXIS']}")
    header.set("GCOUNT", 1, after="PCOUNT")
    return header
