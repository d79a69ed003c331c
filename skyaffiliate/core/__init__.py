"""What all other packages share: spectra and their blocks, threads, units and display."""
