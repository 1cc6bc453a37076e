"""A backward pass that holds the weights and the activations of only one block at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.blockwise.replay import Recording, Replay
from nni_compress.blockwise.shell import Shell
from nni_compress.calibration.data import Calibration
from nni_compress.execution.batches import device_of, tensors_in
from nni_compress.execution.modes import evaluating
from nni_compress.execution.outputs import predictions
from nni_compress.execution.tensors import index_tensors
from nni_compress.layers.adapter import adapter_for
from nni_compress.support.progress import progress
from nni_compress.surgery.probes import probe_of

# Takes the names of some weights by their ids, and a batch. Its context surrounds a part of that
# batch's pass, and gives a tensor by which the pass differentiates, such as a `Tap`'s zero.
Watch = Callable[[Mapping[int, str], Any], AbstractContextManager[Tensor]]


def backward_by_block(
    model: nn.Module, data: Calibration, gradient_at: Callable[[Tensor, Any], Tensor], watch: Watch
) -> Iterator[None]:
    """Send gradients back from the outputs of a model with one stack. Yield after each block.

    A forward pass keeps only each block's input. The blocks are then run again, from the last.

    Args:
        gradient_at: Takes the model's first output and the batch.
    """
    with evaluating(model):
        run = probe_of(data.dummy_input)
        names = list(Recording(model, lambda _: predictions(run(model)), lambda _: None).blocks)
    shell = Shell(model, names, device := device_of(model))
    for module in list(shell.model.modules()):
        adapter_for(module).expose_products(shell.model)
    outside, batches = _names_by_id(shell.model.requires_grad_(False), ""), data.batches_on(device)
    replays = [Replay(shell.model, partial(data.run, batch=batch)) for batch in batches]
    inputs = []
    for name in progress(names, "running forwards", "block"):
        inputs.append([dict(replay.outputs) for replay in replays])
        block = shell.block(name)
        for replay in replays:
            replay.advance(name, block)

    gradients: list[Tensor] = []
    for replay, batch in zip(replays, batches, strict=True):
        last = [tensor.requires_grad_() for tensor in tensors_in(replay.outputs)][:1]
        with torch.enable_grad(), watch(outside, batch) as zero:
            output = next(iter(predictions(replay.finish()).values()))
        gradient = gradient_at(output.detach(), batch)
        gradients.append(torch.autograd.grad(output, [*last, zero], gradient, allow_unused=True)[0])

    for name in progress(names[::-1], "running backwards", "block"):
        block = shell.block(name).requires_grad_(False)
        for index, (replay, outputs) in enumerate(zip(replays, inputs.pop(), strict=True)):
            replay.outputs = outputs
            with (
                torch.enable_grad(),
                watch(outside | _names_by_id(block, name), batches[index]) as zero,
            ):
                args, kwargs = replay.arguments(name, with_gradients=name == names[0])
                x = next(tensors_in((args, kwargs))).requires_grad_()
                output = next(tensors_in(block(*args, **kwargs)))
            found = torch.autograd.grad(output, [x, zero], gradients[index], allow_unused=True)
            gradients[index] = found[0]
        yield
    yield


def _names_by_id(module: nn.Module, prefix: str) -> dict[int, str]:
    refs = index_tensors(module).values()
    return {id(ref.tensor): f"{prefix}.{ref.name}".lstrip(".") for ref in refs}
