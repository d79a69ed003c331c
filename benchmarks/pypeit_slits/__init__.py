"""Real slits with automatic sky rows, beside PypeIt's global sky."""
