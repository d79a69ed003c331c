"""Random exposures and real files, each passed or failed whole."""
