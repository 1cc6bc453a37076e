"""The patterns in which weights are cut: one by one, N:M semi-structured, or in blocks.

A *unit* is what gets one score and is chosen as a whole: a single weight, or a block. Each class
here turns the scores of weights into those of units, and the chosen units back into a mask.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from nni_compress.config.entries import parse_pattern
from nni_compress.errors import ConfigError
from nni_compress.maskers.selection import Candidates, count_true, select_in_rows
from nni_compress.maskers.wrapper import Wrapper


class Weights:
    """Unstructured pruning, in which each weight is a unit. It is the base of the other patterns.

    Scores and masks of weights are laid out like `wrapper.weight`, with the outputs first.

    Args:
        score: A function that computes the score of every weight.
    """

    unit = "weights"

    def __init__(self, wrapper: Wrapper, score: Callable[[], Tensor]) -> None:
        self.wrapper, self.config, self.shape = wrapper, wrapper.config, wrapper.shape
        self.score = score

    @property
    def size(self) -> int:
        """The number of units."""
        return math.prod(self.shape)

    def count_cut(self, mask: Tensor | None) -> int:
        """Return how many units a mask cuts."""
        return 0 if mask is None else self.size - count_true(mask)

    def candidates(self) -> Candidates:
        """Return a score for each unit, and whether it can still be cut."""
        kept = self.wrapper.kept
        return Candidates(self.score().flatten(), None if kept is None else kept.flatten())

    def mask(self, survivors: Tensor) -> Tensor:
        """Turn flags for the units that stay into a mask of weights that includes earlier cuts."""
        mask, kept = survivors.view(self.shape), self.wrapper.kept
        return mask if kept is None else mask.logical_and_(kept)


class SemiStructured(Weights):
    """N:M sparsity, which keeps N of every M consecutive weights along the input dimension.

    For a target below the pattern's full sparsity, only the weights that the full pattern would cut
    are candidates, and those with the lowest scores are cut first.
    """

    def candidates(self) -> Candidates:
        scores, kept = self.score(), self.wrapper.kept
        doomed = ~self.full_mask(scores)
        eligible = doomed if kept is None else doomed & kept
        return Candidates(scores.flatten(), eligible.flatten())

    def is_complete_at(self, sparsity: float) -> bool:
        """Return whether `sparsity` reaches that of the full pattern, such as 0.5 for 2:4."""
        stay, width = parse_pattern(self.config["pattern"])
        return sparsity >= (width - stay) / width

    def full_mask(self, scores: Tensor) -> Tensor:
        """Return the mask of the full N:M pattern. It includes earlier cuts."""
        stay, width = parse_pattern(self.config["pattern"])
        inputs_last, kept = scores.movedim(1, -1), self.wrapper.kept
        kept = None if kept is None else kept.movedim(1, -1).reshape(-1, width)
        mask = select_in_rows(inputs_last.reshape(-1, width), width - stay, kept)
        return mask.view(inputs_last.shape).movedim(-1, 1)


class Blocks(Weights):
    """Block sparsity, in which each unit is a tile of `[outputs, inputs]` weights.

    A convolution has separate blocks at each position of its kernel. With `zeros_per_block`, a
    chosen block loses only that many weights, those with the lowest scores.
    """

    unit = "blocks"

    def __init__(self, wrapper: Wrapper, score: Callable[[], Tensor]) -> None:
        super().__init__(wrapper, score)
        self.height, self.width = self.config["block_shape"]
        self.zeros = self.config.get("zeros_per_block", self.height * self.width)
        self.is_partial = self.zeros < self.height * self.width
        self.grid = -(-self.shape[0] // self.height), -(-self.shape[1] // self.width)

    @property
    def size(self) -> int:
        return math.prod((*self.grid, *self.shape[2:]))

    def count_cut(self, mask: Tensor | None) -> int:
        return 0 if mask is None else self.size - count_true(self._uncut(mask))

    def candidates(self) -> Candidates:
        scores, norm = self.score(), self.config.get("block_norm", 1)
        if (kept := self.wrapper.kept) is not None:
            scores = torch.where(kept, scores, 0)
        if norm == math.inf:
            norms = self._tiles(scores, -math.inf).amax(1)
        else:
            # The p-norm's root is left out, since it doesn't change the order. Each power keeps
            # the sign of its score, so that negative scores still rank lowest.
            powers = scores if norm == 1 else scores.abs().pow_(norm).copysign_(scores)
            norms = self._tiles(powers, 0) @ scores.new_ones(self.height * self.width)
        return Candidates(norms, None if kept is None else self._uncut(kept))

    def mask(self, survivors: Tensor) -> Tensor:
        if self.is_partial:
            kept = self.wrapper.kept
            kept = None if kept is None else self._tiles(kept, True)
            tiles = select_in_rows(self._tiles(self.score(), math.inf), self.zeros, kept)
            tiles |= survivors[:, None]
        else:
            tiles = torch.stack([survivors] * (self.height * self.width), dim=1)
        rows, columns = self.grid
        padded = tiles.view(rows, columns, -1, self.height, self.width).permute(0, 3, 1, 4, 2)
        padded = padded.reshape(rows * self.height, columns * self.width, *self.shape[2:])
        return super().mask(padded[: self.shape[0], : self.shape[1]].flatten())

    def _tiles(self, tensor: Tensor, padding: float) -> Tensor:
        """Rearrange a tensor to have one row for each block, filling edge blocks with `padding`."""
        rows, columns = self.grid
        cube = tensor.reshape(*self.shape[:2], -1)
        missing = rows * self.height - self.shape[0], columns * self.width - self.shape[1]
        if any(missing):
            cube = F.pad(cube, (0, 0, 0, missing[1], 0, missing[0]), value=padding)
        tiles = cube.reshape(rows, self.height, columns, self.width, -1).permute(0, 2, 4, 1, 3)
        return tiles.reshape(-1, self.height * self.width)

    def _uncut(self, mask: Tensor) -> Tensor:
        """Return which blocks have weights left, and fewer than `zeros_per_block` cut ones."""
        uncut = self._tiles(mask, False).any(1)
        if self.is_partial:
            uncut &= self._tiles(~mask, False).sum(1, dtype=torch.int32) < self.zeros
        return uncut


def units_of(wrapper: Wrapper, score: Callable[[], Tensor]) -> Weights:
    """Return the `Weights`, `SemiStructured` or `Blocks` that the wrapper's config asks for."""
    config = wrapper.config
    if "pattern" in config:
        return SemiStructured(wrapper, score)
    if "block_shape" in config:
        return Blocks(wrapper, score)
    return Weights(wrapper, score)


def check_fit(wrappers: list[Wrapper]) -> None:
    """Raise if any tensor's shape doesn't fit its pattern. One error covers all such tensors."""
    misfits = {}
    for wrapper in wrappers:
        config, shape = wrapper.config, wrapper.shape
        pattern = config.get("pattern", config.get("block_shape"))
        if pattern is not None and len(shape) < 2:
            misfits[wrapper] = f"{wrapper.label!r} is no matrix, as {pattern!r} needs"
        elif "pattern" in config and shape[1] % (width := parse_pattern(config["pattern"])[1]):
            misfits[wrapper] = (
                f"{wrapper.label!r} has {shape[1]} inputs to each filter, but the pattern "
                f"{pattern!r} needs a multiple of {width}"
            )
    if misfits:
        raise ConfigError(
            f"{'; '.join(list(misfits.values())[:3])}; {exclusion_hint(list(misfits))}"
        )


def exclusion_hint(wrappers: list[Wrapper]) -> str:
    """Return advice for an error message: the `config_list` entry that excludes these tensors."""
    if all(wrapper.label == wrapper.name for wrapper in wrappers):
        entry = {"op_names": [wrapper.name for wrapper in wrappers], "exclude": True}
    else:
        entry = {"tensor_fqn": [wrapper.tensor_fqn for wrapper in wrappers], "exclude": True}
    return f"add {entry} to the end of the config_list"
