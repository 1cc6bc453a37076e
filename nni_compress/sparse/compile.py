"""Choosing, by timing, which layers run on the sparse kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nni_compress.execution.batches import fresh_example, run_example
from nni_compress.execution.models import clean_copy, unwrap
from nni_compress.execution.modes import entry_point, evaluating, unfused_attention
from nni_compress.execution.watching import hooked
from nni_compress.kernels.integer import skipping
from nni_compress.kernels.native import thread_pool
from nni_compress.kernels.sparse import operators
from nni_compress.kernels.sparse.layers import (
    SparseLayer,
    as_dense,
    is_candidate,
    make_sparse,
    obstacle,
    own_behaviour,
)
from nni_compress.profiling.timing import latencies_ms, median_seconds
from nni_compress.quantized.deferred import materialize
from nni_compress.quantized.swapping import places_of_weights
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.support.tables import Rows, format_table
from nni_compress.surgery.report import Result

_Model = TypeVar("_Model", bound=nn.Module)
_MIN_ZEROS = 0.4  # below this the kernel never wins, and isn't timed
_MIN_GAIN = 1.1  # so that noise doesn't decide
_LAYER_SECONDS, _MODEL_SECONDS = 0.05, 1.0


@dataclass
class LayerChoice:
    """One layer, with its times for all its calls in one run, if it was timed.

    Attributes:
        sparsity: The share of its weights that are zero, or if it is quantised, of its 1x4 blocks.
        note: Why it stays dense.
    """

    name: str
    sparsity: float
    dense_ms: float | None = None
    sparse_ms: float | None = None
    note: str = ""

    @property
    def is_sparse(self) -> bool:
        return not self.note


@dataclass(frozen=True, repr=False)
class SparseReport(Rows[LayerChoice]):
    """A `LayerChoice` for each candidate, which iterating gives, and the whole model's times."""

    layers: tuple[LayerChoice, ...]
    dense_ms: float
    sparse_ms: float
    notes: tuple[str, ...]

    @property
    def speedup(self) -> float:
        return self.dense_ms / self.sparse_ms

    def __repr__(self) -> str:
        rows = [
            [
                row.name,
                f"{row.sparsity:.1%}",
                *("" if ms is None else f"{ms:.3f}" for ms in (row.dense_ms, row.sparse_ms)),
                "sparse" if row.is_sparse else f"dense: {row.note}",
            ]
            for row in self
        ]
        table = format_table(["layer", "zeros", "dense ms", "sparse ms", "runs"], rows, "<>>><")
        summary = (
            f"{sum(row.is_sparse for row in self)} of {len(self)} layers are sparse: "
            f"{self.sparse_ms:.3g} ms a call against {self.dense_ms:.3g}, {self.speedup:.2f}x"
        )
        return "\n".join([table, summary, *self.notes])


@entry_point("timing the layers")
def compile_sparse(model: _Model, dummy_input: Any) -> Result[_Model, SparseReport]:
    """Return a copy for CPU inference, with a sparse kernel in the layers where that is faster.

    Linear layers, `Conv1D` and 1x1 convolutions are timed on the inputs that `dummy_input` gives
    them, with the current number of threads. The copy is in eval mode, with frozen parameters.
    A quantised layer skips the blocks of 1x4 weights that are zero, and gives the same output.

    Examples:
        >>> model, x = nn.Linear(512, 512), torch.randn(64, 512)
        >>> pruner = nc.LevelPruner(model, [{"op_types": ["Linear"], "sparsity": 0.95}])
        >>> fast = nc.compile_sparse(pruner.compress(), x).model
        >>> torch.allclose(fast(x), model(x), atol=1e-5)
        True
    """
    dense = clean_copy(as_dense(unwrap(model))).requires_grad_(False).eval()
    for weight in places_of_weights(dense):
        skipping.set_sparse(weight, False)
    candidates = {module: name for name, module in dense.named_modules() if is_candidate(module)}
    seen = _inputs_of(dense, list(candidates), dummy_input)
    choices, sparse = {}, {}
    for module, name in candidates.items():
        choices[module] = choice = LayerChoice(name, _zeros(module.weight))
        if (layer := _try_layer(module, seen.pop(module, []), choice)) is not None:
            sparse[module] = layer

    def assemble() -> Any:
        floats = {old: new for old, new in sparse.items() if isinstance(new, SparseLayer)}
        twin = clean_copy(dense, {id(module): module for module in floats})
        for module in sparse.keys() - floats.keys():
            skipping.set_sparse(twin.get_submodule(candidates[module]).weight, True)  # type: ignore[arg-type]
        return make_sparse(twin, floats)

    compiled = assemble()
    run_example(compiled, fresh_example(compiled, dummy_input))
    if read := [module for module, layer in sparse.items() if getattr(layer, "dense_reads", 0)]:
        for module in read:
            choices[module].note = "the model's own code reads its weight"
            del sparse[module]
        compiled = assemble()

    dense_ms, sparse_ms = latencies_ms(
        [dense, compiled], dummy_input, _MODEL_SECONDS * bool(sparse)
    )
    if not sparse or sparse_ms >= dense_ms:
        for module in sparse:
            choices[module].note = "the whole model was no faster"
        compiled, sparse_ms = dense, dense_ms
    return Result(compiled, SparseReport(tuple(choices.values()), dense_ms, sparse_ms, _notes()))


def _zeros(weight: Any) -> float:
    if isinstance(weight, QuantizedWeight):
        return skipping.zero_blocks(weight)
    return float((weight == 0).float().mean()) if isinstance(weight, Tensor) else 0.0


def _inputs_of(
    model: nn.Module, modules: Sequence[nn.Module], dummy_input: Any
) -> dict[nn.Module, list[Tensor]]:
    """Each call's input. Calls of one shape and layout share a tensor, to save memory."""
    seen: defaultdict[nn.Module, list[Tensor]] = defaultdict(list)
    examples: dict[Any, Tensor] = {}

    def note(module: nn.Module, args: tuple[Any, ...], _: Any) -> None:
        if args and not (x := args[0]).is_nested:
            x = materialize(x)
            seen[module].append(examples.setdefault((x.shape, x.stride(), x.dtype), x))

    with evaluating(model), unfused_attention(), hooked(modules, note):
        run_example(model, fresh_example(model, dummy_input))
    return seen


@torch.no_grad()
def _try_layer(module: nn.Module, inputs: list[Tensor], choice: LayerChoice) -> nn.Module | None:
    """Fill in the choice, and return the sparse layer if that is chosen."""
    if choice.sparsity < _MIN_ZEROS:
        is_quantized = isinstance(module.weight, QuantizedWeight)
        choice.note = "too few 1x4 blocks of zeros" if is_quantized else "too few zeros"
    elif not inputs:
        choice.note = "dummy_input doesn't call it"
    elif reason := _obstacle(module):
        choice.note = reason
    else:
        layer = sparse_form(module)
        calls = [partial(lambda each: list(map(each, inputs)), each) for each in (module, layer)]
        seconds = median_seconds(calls, _LAYER_SECONDS, torch.device("cpu"))
        choice.dense_ms, choice.sparse_ms = (1000 * each for each in seconds)
        if seconds[0] >= _MIN_GAIN * seconds[1]:
            return layer
        choice.note = "sparse isn't clearly faster"
    return None


def _obstacle(module: nn.Module) -> str | None:
    if not isinstance(weight := module.weight, QuantizedWeight):
        return obstacle(module)
    if operators.KERNEL is None or weight.device.type != "cpu":
        return "there is no sparse kernel for integers here"
    return own_behaviour(module) or skipping.obstacle(weight, module)


def sparse_form(module: nn.Module) -> nn.Module:
    """Return a layer that computes the same with the sparse kernel."""
    if not isinstance(module.weight, QuantizedWeight):
        return SparseLayer(module)
    twin = clean_copy(module)
    skipping.set_sparse(twin.weight, True)  # type: ignore[arg-type]
    return twin


def _notes() -> tuple[str, ...]:
    if operators.KERNEL is None:
        return (
            "The kernel isn't built, so torch's own sparse product stands in, which is much "
            "slower. Install nni_compress again where there is GCC or Clang.",
        )
    if torch.get_num_threads() > 1 and not thread_pool():
        return ("The kernel uses one thread, since this build of torch has no OpenMP to share.",)
    return ()
