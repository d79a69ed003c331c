"""Damaged input gives a result or a SkySubtractionError, in bounded time and memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.parametrize(
    ("reader", "count"), [("header", 200), ("mask", 80), ("ranges", 80), ("model", 60)]
)
def test_reader(reader, count):
    # A process of its own, so that the caps, and any crash, are its own too.
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.fuzz", reader, "0", str(count)]
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stdout[-20:] + done.stderr
    assert min(done.stdout.count(" result\n"), done.stdout.count(" refused:")) > count / 20
