"""NNI's way to shrink a model: in place, from a mask file."""

from __future__ import annotations

from typing import Any

from torch import nn

from nni_compress.execution.models import unwrap
from nni_compress.execution.modes import entry_point
from nni_compress.pruners.export import read_masks, with_zeros, zero_once
from nni_compress.pruners.mask_set import finalize
from nni_compress.support.files import PathLike
from nni_compress.surgery.report import ShrinkReport
from nni_compress.surgery.shrink import Shrinker


class ModelSpeedup:
    """Applies a mask file, and shrinks the model in place, as `shrink(..., exact=False)` would.

    Attributes:
        report: What `speedup_model` cut, and what stayed and why.
    """

    def __init__(
        self, model: nn.Module, dummy_input: Any, masks_file: PathLike, map_location: Any = None
    ) -> None:
        self.model, self._dummy_input = unwrap(model), dummy_input
        self._masks = read_masks(self.model, masks_file, map_location).masks
        self.report: ShrinkReport | None = None

    @entry_point("shrinking")
    def speedup_model(self) -> nn.Module:
        """Shrink the model, and return it. Training it needs a new optimizer."""
        masked = with_zeros(self.model, {ref.name: mask for ref, mask in self._masks.items()})
        shrinker = Shrinker(masked, self._dummy_input, exact=False)
        finalize(self.model)
        zero_once(self._masks)
        shrinker.surgery.in_place(self.model)
        self._masks, self.report = {}, shrinker.report
        return self.model
