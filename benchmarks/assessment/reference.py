"""Subtract the sky with whichever package is on the path, from and to pickled arrays."""

import pickle
import sys
import warnings
from pathlib import Path

import skyaffiliate as sa

from ..real_data.dataset import build_input, get_flux_view


def subtract_sky(dataset, options):
    """Return the cleaned flux, or None if the data is refused."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return get_flux_view(sa.subtract_sky(build_input(dataset, 0), **options))
    except sa.SkySubtractionError:
        return None


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_bytes(pickle.dumps(subtract_sky(*pickle.loads(path.read_bytes()))))
