"""Printing text that comes from users' files and their names."""

from typing import TextIO


def escape_text(text: object) -> str:
    """Return ``text`` with escape sequences for the characters that would control a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def print_line(text: str, file: TextIO | None = None) -> None:
    """Print ``text`` as one line."""
    print(escape_text(text), file=file)
