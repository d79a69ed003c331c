"""Exposures read from files."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.estimate import Product, Renderer
from ..core.spectra import Spectra
from ..io.exposure import Exposure
from ..io.headers import Card
from ..io.part import Replacement
from ..io.writer import ProductSource
from .base import Container


class ExposureContainer(Container):
    """Adapts an `~skyaffiliate.Exposure`, without loading spectral-cube or specutils."""

    def __init__(self, exposure: Exposure, uncertainty: Any) -> None:
        self.exposure, self.part = exposure, exposure._part
        self.spectra, self.axis = self.part.build_spectra(), self.part.public_axis
        self.file_spectra = self.spectra
        if uncertainty is not None:
            self.attach_uncertainty(uncertainty, None, self.part.unit)

    def get_shape(self) -> tuple[int, ...]:
        """Return the shape of the exposure's ``data``."""
        return super().get_shape()[self.part.is_single :]

    def with_variance(self, variance: np.ndarray) -> Container:
        """Return the same data with a ``variance``, which its file gains as an extension."""
        return ExposureContainer(Exposure([self.part.with_variance(variance)]), None)

    def build(
        self, spectra: Spectra, renderer: Renderer, product: Product, cards: Sequence[Card]
    ) -> Any:
        """Return an exposure that computes its values when they are needed."""
        if self.uncertainty is not None:
            # The file's own uncertainty is the one that goes back into the file.
            stored = replace(spectra.stored, uncertainty=self.file_spectra.stored.uncertainty)
            spectra = replace(spectra, stored=stored).with_encoding(
                kind=self.file_spectra.encoding.kind
            )
            renderer = renderer.with_kind(self.file_spectra.encoding.kind)
        replacement = Replacement(
            product, cards, spectra.backing.files, ProductSource(spectra, renderer)
        )
        return Exposure([self.part.with_replacement(replacement)])

    def render_uncertainty(self, spectra: Spectra, renderer: Renderer) -> Any:
        """Return the uncertainty after the subtraction."""
        if self.uncertainty is None:
            return self.build(spectra, renderer, "clean", ()).uncertainty
        return super().render_uncertainty(spectra, renderer)
