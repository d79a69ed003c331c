"""Arrays in, arrays out.

Spectra are rows and channels are columns, in either memory order. NaN marks a sample
that holds no data.
"""
