"""What a layer should output, for the changed model to compute what the dense one does."""

from __future__ import annotations

import torch
from torch import Tensor

from nni_compress.calibration.lockstep import Pass
from nni_compress.calibration.survey import Site
from nni_compress.execution.precision import at_least_float32


def find_targets(site: Site, changed: Pass, dense: Pass, chosen: Tensor) -> dict[str, Tensor]:
    """Return the targets and the margins for `Regression.update`, as far as they can be known.

    The targets are the dense layer's outputs without its bias. If a shortcut is added to those
    outputs, the layer must also cancel the error that the shortcut has picked up from earlier
    changes, so that error is subtracted.

    Args:
        changed: A pass of the model with its earlier layers changed, paused at the layer.
        dense: A pass of the dense model on the same batch.
        chosen: The flat indices of the samples to return them for.
    """
    ours, theirs = changed.pause, dense.pause
    if ours is None or theirs is None or theirs.run is None or site.is_routed:
        return {}
    received = ours.call.input
    if (
        changed.paused_at != dense.paused_at
        or received.tensor.shape != theirs.call.input.tensor.shape
    ):
        return {}
    output = theirs.run()

    def rows(tensor: Tensor) -> Tensor:
        samples = torch.atleast_2d(tensor.reshape(output.shape).movedim(received.channel_dim, -1))
        return at_least_float32(take_samples(samples, samples.shape[:-1], chosen))

    outputs = rows(output)
    targets = outputs - (0 if theirs.call.bias is None else theirs.call.bias)
    gain = torch.ones_like(targets[0]) if site.gain is None else site.gain
    shortcut: Tensor | int = 0
    if site.shortcut is not None:
        drifted, exact = changed.notes.get(site.shortcut), dense.notes.get(site.shortcut)
        if drifted is None or exact is None:
            return {"targets": targets}
        if site.projection is not None:
            drifted, exact = site.projection(drifted), site.projection(exact)
        if not drifted.numel() == exact.numel() == output.numel():
            return {"targets": targets}
        # The correction is divided by the norm's gain, which needs damping where that is near 0.
        damping = 0 if site.gain is None else 0.1 * gain.square().mean() + 1e-30
        shortcut = rows(exact)
        drift = shortcut - rows(drifted)
        drift = _bounded(drift, shortcut) if received.window is None else drift
        targets += drift * (gain / (gain.square() + damping))
    if not site.is_rectified or received.window is None:
        return {"targets": targets}
    before_relu = outputs * gain + (0 if site.shift is None else site.shift) + shortcut
    return {"targets": targets, "margins": before_relu / (gain.abs() + 1e-15)}


def _bounded(drift: Tensor, stream: Tensor) -> Tensor:
    """Shorten each token's drift to at most the length of a typical token in the stream.

    A language model has a few tokens that are thousands of times larger. If a cut changes those, a
    layer would take on huge weights to restore them, and spoil the others.
    """
    shares: Tensor = stream.norm(dim=1).median() / drift.norm(dim=1, keepdim=True)
    return drift * shares.nan_to_num(1).clamp(max=1)


def take_samples(view: Tensor, shape: torch.Size, indices: Tensor) -> Tensor:
    """Return some samples of a view whose leading dimensions, `shape`, run over them.

    `torch.unravel_index` would copy the shape to the GPU, and wait for that.
    """
    places = [indices // shape[dim + 1 :].numel() % size for dim, size in enumerate(shape)]
    return view[tuple(places)]
