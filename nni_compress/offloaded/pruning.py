"""One-shot pruning of a model that doesn't fit in memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, TypeVar, cast

from torch import nn

from nni_compress.blockwise.driver import BlockByBlock
from nni_compress.blockwise.pieces import Piece
from nni_compress.calibration.data import split_data
from nni_compress.config.entries import ONESHOT_KEYS, ConfigList, Entry, check_entries
from nni_compress.config.resolve import SelectionError, resolve
from nni_compress.errors import ConfigError, listing, warn
from nni_compress.execution.batches import Forward, check_dummy_input
from nni_compress.execution.models import unwrap
from nni_compress.execution.modes import entry_point
from nni_compress.execution.tensors import index_tensors
from nni_compress.layers.blocks import is_inside
from nni_compress.layers.obstacles import refuse_quantized
from nni_compress.maskers.base import StructuredWeightMasker, WeightMasker
from nni_compress.maskers.registry import find_masker
from nni_compress.profiling.fidelity import Fidelity
from nni_compress.pruners.checks import warn_of_adapters
from nni_compress.pruners.oneshot import OneshotPruner
from nni_compress.pruners.report import LayerReport, PruningReport
from nni_compress.support.files import PathLike
from nni_compress.surgery.edits import Surgery
from nni_compress.surgery.pretrained_config import config_edits
from nni_compress.surgery.probes import with_noise
from nni_compress.surgery.report import Result
from nni_compress.surgery.shrink import shrink

_Model = TypeVar("_Model", bound=nn.Module)


@dataclass(frozen=True, repr=False)
class BlockPruningReport(PruningReport):
    """A pruner's report, with how close the result is to the dense model."""

    fidelity: Fidelity | None = None

    def __repr__(self) -> str:
        return f"{super().__repr__()}\nfidelity: {self.fidelity}"


@entry_point("pruning")
def prune_by_block(
    model: _Model,
    dummy_input: Any,
    calibration: Iterable[Any],
    config_list: ConfigList,
    *,
    pruning_algorithm: str | type = "refit",
    forward: Forward | None = None,
    validation: Iterable[Any] | None = None,
    folder: PathLike | None = None,
) -> Result[_Model, BlockPruningReport]:
    """Return a pruned copy of a model whose weights may be on disk, and a report.

    Each block is loaded, pruned as by `OneshotPruner`, and shrunk if the masker cuts filters.
    Layers outside the blocks stay as they are. The other arguments are as for `quantize`.

    Examples:
        >>> model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)))
        >>> batches = list(torch.randn(256, 8).split(32))
        >>> config_list = [{"op_types": ["Linear"], "sparsity": 0.25}]
        >>> nc.prune_by_block(model, batches[0], batches, config_list).report.sparsity
        0.25
    """
    masker, dense = find_masker(pruning_algorithm), unwrap(model)
    entries = check_entries(config_list, {**ONESHOT_KEYS, **masker.config_keys}, lambda each: each)
    refuse_quantized(dense, "pruning")
    check_dummy_input(dummy_input)
    example = with_noise(dummy_input)
    blocks = BlockByBlock(dense, example, split_data(example, calibration, validation, forward))
    selected, outside = _select(blocks, entries, masker)

    def compress(piece: Piece) -> tuple[nn.Module, list[dict[str, Any]]]:
        if all(entry.get("exclude") for entry in piece.entries(selected)):
            return piece.model, []
        pruner = OneshotPruner(
            piece.model,
            piece.entries(selected),
            pruning_algorithm,
            dummy_input=piece.example,
            process_group=False,
        )
        pruner.compress(piece.calibration.batches, loss=_refuse_gradients)
        rows, pruned = list(map(asdict, pruner.report())), pruner.finalize()
        is_structured = issubclass(masker, StructuredWeightMasker)
        return shrink(pruned, piece.example).model if is_structured else pruned, rows

    settings = {"pruning_algorithm": masker, "config_list": entries}
    twin, rows, fidelity = blocks.run(compress, folder, settings)
    if fidelity.is_damaged:
        warn(f"the pruned model is badly damaged: it has {fidelity}. Cut less")
    note = f"without {listing(outside)}: outside the blocks" if outside else ""
    report = BlockPruningReport(tuple(LayerReport(**row) for row in rows), note, fidelity)
    return Result(cast(_Model, Surgery(config_edits(twin)).apply(twin)), report)


def _select(
    blocks: BlockByBlock, entries: list[Entry], masker: type[WeightMasker]
) -> tuple[dict[str, Entry], list[str]]:
    """Return the entry of each tensor in the blocks, and the selected tensors outside them."""
    tensors = index_tensors(blocks.hollow)
    selection = resolve(blocks.hollow, tensors, entries, masker.planner_class.default_kinds)
    warn_of_adapters(blocks.hollow, selection)
    pruned = {candidate.place.name: entry for candidate, entry in selection.pruned}
    outside = [name for name in pruned if not is_inside(name, blocks.names)]
    if len(outside) == len(pruned):
        raise SelectionError("config_list selects nothing inside the model's blocks")
    excluded = {ref.name for ref in selection.excluded if isinstance(ref.tensor, nn.Parameter)}
    chosen = pruned | {name: {"exclude": True} for name in sorted(excluded)}
    return {name: entry for name, entry in chosen.items() if name not in outside}, outside


def _refuse_gradients(outputs: Any, batch: Any) -> Any:
    raise ConfigError("a block alone has no loss; choose a masker that needs no gradients")
