"""The explorer in a real browser. It needs Chromium on the path, and the extra ``browser``."""

import re
import shutil
import socket
import subprocess
import sys

import nbformat
import pytest

SERVER_TIMEOUT_MS = 120_000
TARGET_Y, TARGET_X = 7, 15
# The last line shows where the target is drawn, as fractions of the image.
CELL = f"""
import ipyevents, ipywidgets, skyaffiliate as sa
from skyaffiliate.diagnostics.explorer import _Explorer
cube = sa.simulate.muse_like((20, 22), wavelength=range(7700, 8000)).data
explorer = _Explorer(sa.subtract_sky(cube, full_output=True), ipywidgets, ipyevents.Event)
display(explorer.widget)
x, y = explorer.to_data.inverted().transform([{TARGET_X}, {TARGET_Y}]) / explorer.image_height
print(f"target {{x:.4f}} {{1 - y:.4f}}")
"""


@pytest.fixture
def notebook_url():
    pytest.importorskip("voila")
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)]), "page.ipynb")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "voila", "page.ipynb", "--no-browser", f"--port={port}"]
    with subprocess.Popen([*command, "--Voila.ip=127.0.0.1"], stderr=subprocess.PIPE) as server:
        try:
            assert any(b"is running at" in line for line in server.stderr)
            yield f"http://127.0.0.1:{port}/"
        finally:
            server.terminate()
            server.communicate()


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on the path")
def test_click_on_the_white_light_image_selects_that_spaxel(notebook_url):
    sync_api = pytest.importorskip("playwright.sync_api")
    with sync_api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(SERVER_TIMEOUT_MS)
        page.goto(notebook_url)
        text = page.get_by_text(re.compile(r"^target \d")).inner_text()
        x, y = map(float, text.split()[1:])
        image = page.locator("img.widget-image").first
        sync_api.expect(image).to_have_js_property("naturalHeight", 440, timeout=SERVER_TIMEOUT_MS)
        height = image.bounding_box()["height"]
        image.click(position={"x": x * height, "y": y * height})
        for index, expected in enumerate([TARGET_Y, TARGET_X]):
            readout = page.locator(".widget-readout").nth(index)
            sync_api.expect(readout).to_have_text(str(expected), timeout=SERVER_TIMEOUT_MS)
