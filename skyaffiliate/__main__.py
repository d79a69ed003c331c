"""``python -m skyaffiliate``."""

import sys

from .cli import program

if __name__ == "__main__":
    sys.exit(program())
