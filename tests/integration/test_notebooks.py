"""What a user sees in a real Jupyter kernel."""

import nbformat
import pytest
from nbclient import NotebookClient

SLOW = """
import time
from skyaffiliate.core import parallel
_ = list(parallel.map_in_threads(time.sleep, [0.2] * 4, 1, "Fitting"))
"""


def execute_notebook(notebook):
    NotebookClient(notebook, timeout=300, kernel_name="python3").execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def count_pictures(shown):
    return sum("image/png" in item.get("data", ()) for item in shown)


@pytest.fixture(autouse=True)
def _inline_plots(monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)


def test_progress_shows_and_plots_and_warnings_appear_once():
    cells = [
        "import skyaffiliate as sa\n"
        "result = sa.ZAPSkySubtractor().run(sa.simulate.muse_like((20, 20)).data)",
        SLOW,
        "result.plot()",
        "figure = result.plot()",
        "result.explore()",
        "scene = sa.simulate.lamost_like(20, 1)\n"
        "sa.subtract_sky(scene.data, is_sky=scene.is_sky, full_output=True)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    _, slow, returned, assigned, widget, warned = execute_notebook(notebook)
    assert any("Fitting:" in item.text and item.name == "stdout" for item in slow)
    assert count_pictures(returned) == count_pictures(assigned) == 1
    assert count_pictures(widget) == 0
    assert "application/vnd.jupyter.widget-view+json" in widget[-1].data
    texts = [item.get("text") or item.data["text/html"] for item in warned]
    assert "".join(texts).count("The sky comes from one spectrum") == 1
