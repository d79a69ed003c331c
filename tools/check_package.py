"""Install the wheel, the sdist and the repository's HEAD in turn, and run the demo of each."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command, directory):
    subprocess.run(list(map(str, command)), cwd=directory, check=True)


with tempfile.TemporaryDirectory() as name:
    folder, python = Path(name), Path(name) / "venv/bin/python"
    run(sys.executable, "-m", "build", "--quiet", "--outdir", "dist", ROOT, directory=folder)
    run(sys.executable, "-m", "venv", "venv", directory=folder)
    for source in [
        *folder.glob("dist/*.whl"),
        *folder.glob("dist/*.tar.gz"),
        f"git+{ROOT.as_uri()}",
    ]:
        print(f"== {source}", flush=True)
        run(python, "-m", "pip", "install", "--quiet", "--no-compile", source, directory=folder)
        run(python.with_name("skyaffiliate"), "demo", directory=folder)
        run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "skyaffiliate", directory=folder)
