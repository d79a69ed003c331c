"""Summaries as text and as HTML."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any


def format_html_table(title: str, rows: Mapping[str, Any], notes: Iterable[str] = ()) -> str:
    """Return a titled table with warnings below it; all text is escaped."""
    cell = 'style="text-align:left;padding:0.15em 0.8em"'
    body = "".join(
        f"<tr><th {cell}>{escape(name)}</th><td {cell}>{escape(str(value))}</td></tr>"
        for name, value in rows.items()
    )
    box = 'style="border-left:4px solid #d55e00;padding:0.2em 0.6em;margin:0.4em 0"'
    warnings = "".join(f"<p {box}>{escape(note)}</p>" for note in notes)
    return f"<div><strong>{escape(title)}</strong><table>{body}</table>{warnings}</div>"


def format_text_table(title: str, rows: Mapping[str, Any], notes: Iterable[str] = ()) -> str:
    """Return the same as plain text."""
    width = max(map(len, rows))
    lines = [f"  {name:<{width}}  {value}" for name, value in rows.items()]
    return "\n".join([title, *lines, *(f"  Note: {note}" for note in notes)])


def abbreviate_notes(rows: Mapping[str, str], notes: Sequence[str]) -> dict[str, str]:
    """Return ``rows`` with a reference to the warnings, which a notebook has already shown."""
    rows = dict(rows)
    grade, _, reason = rows.get("Verdict", "").partition(". ")
    if reason and any(note.endswith(reason) for note in notes):
        rows["Verdict"] = f"{grade}, because of a warning."
    return rows | ({"Warnings": f"{len(notes)}, in the attribute notes"} if notes else {})
