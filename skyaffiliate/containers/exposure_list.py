"""Files that each hold one fibre of the same exposure."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.estimate import Product, Renderer
from ..core.spectra import Backing, Spectra
from ..exceptions import SkySubtractionError
from ..io.exposure import Exposure
from ..io.headers import Card
from ..io.part import Replacement
from .base import Container
from .spectrum import ListContainer


def has_one_spectrum(exposure: Exposure) -> bool:
    """Return whether ``exposure`` holds a single spectrum."""
    return len(exposure._parts) == 1 and len(exposure._part.layout.data.extent) == 1


class ExposureListContainer(ListContainer):
    """Adapts a list of exposures of one spectrum each, as the fibres of one frame."""

    def __init__(self, exposures: Sequence[Exposure], uncertainty: Any) -> None:
        for exposure in exposures:
            if not has_one_spectrum(exposure):
                raise SkySubtractionError(
                    f"{exposure.path.name} holds several spectra. Clean such exposures one at a "
                    "time; a list is for files that each hold one fibre."
                )
        self.parts = [exposure._part for exposure in exposures]
        super().__init__(
            [part.data if part.is_single else part.data[0] for part in self.parts], uncertainty
        )
        self.has_user_uncertainty = uncertainty is not None
        rows = [part.build_spectra() for part in self.parts]
        sky_flags = [row.is_sky for row in rows if row.is_sky is not None]
        self.spectra = replace(
            self.spectra,
            is_sky=np.concatenate(sky_flags) if len(sky_flags) == len(rows) else None,
            is_subtracted=all(row.is_subtracted for row in rows),
            backing=Backing(
                files=tuple(file for row in rows for file in row.backing.files),
                notes=tuple(dict.fromkeys(note for row in rows for note in row.backing.notes)),
            ),
        )

    def with_variance(self, variance: np.ndarray) -> Container:
        """Return the same data with a ``variance``, which each file gains as an extension."""
        rows = zip(self.parts, self._split_variance(variance), strict=True)
        exposures = [Exposure([part.with_variance(row[None])]) for part, row in rows]
        return ExposureListContainer(exposures, None)

    def build(
        self, spectra: Spectra, renderer: Renderer, product: Product, cards: Sequence[Card]
    ) -> Any:
        """Return a list of new exposures, each of which can be written as its file was."""
        replacement = Replacement(product, cards, spectra.backing.files)
        exposures = []
        results = super().build(spectra, renderer, product, cards)
        for part, spectrum in zip(self.parts, results, strict=True):
            loaded = {"flux": spectrum.flux.value[None]}
            if spectrum.uncertainty is not None and not self.has_user_uncertainty:
                values = spectrum.uncertainty.array[None].astype(part.uncertainty.array.dtype)
                loaded["uncertainty"] = np.sqrt(values) if part.layout.kind == "istd" else values
            exposures.append(Exposure([part.with_replacement(replacement, loaded)]))
        return exposures
