"""Checking that a masker, a config and a pruner's other arguments can work together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nni_compress.config import values
from nni_compress.config.entries import PATTERN_KEYS, Entry
from nni_compress.config.resolve import Selection
from nni_compress.errors import ConfigError, listing, warn
from nni_compress.execution import steps
from nni_compress.execution.ranks import Ranks
from nni_compress.execution.sharding import refuse_sharded
from nni_compress.layers.adapter import type_names
from nni_compress.layers.obstacles import has_unmerged_lora
from nni_compress.maskers.base import StructuredWeightMasker, WeightMasker, makes_own_masks
from nni_compress.maskers.patterns import check_fit, exclusion_hint
from nni_compress.maskers.wrapper import Wrapper


def check_combination(
    masker: WeightMasker,
    entries: Sequence[Entry],
    *,
    global_sort: bool,
    round_to: int,
    is_gradual: bool,
    has_example: bool,
) -> None:
    """Raise if the masker conflicts with another setting. `docs/config.md` lists the conflicts."""
    is_structured = isinstance(masker, StructuredWeightMasker)
    own_masks = makes_own_masks(masker)
    patterned = [
        f"{key!r} in config_list[{index}]"
        for index, entry in enumerate(entries)
        for key in PATTERN_KEYS
        if key in entry and not entry.get("exclude")
    ]
    pattern = patterned[0] if patterned else ""
    unit = next((f"'unit': {entry['unit']!r}" for entry in entries if "unit" in entry), "")
    conflicts = [
        (
            unit and (own_masks or not is_structured),
            f"doesn't score filters, so it can't follow {unit}; use 'refit_filter' or 'l1'",
        ),
        (unit and not has_example, f"must trace the model for {unit}; pass dummy_input"),
        (
            not own_masks and type(masker).score is WeightMasker.score,
            "implements neither score nor calc_mask; add one of them",
        ),
        (
            masker.compare not in ("tensor", "row"),
            f"has compare={masker.compare!r}, which must be 'tensor' or 'row'",
        ),
        (
            pattern and is_structured,
            f"cuts whole filters, so it can't follow {pattern}; use an element masker, as 'level'",
        ),
        (
            pattern and own_masks,
            f"makes its own masks, so it can't follow {pattern}; use a masker that scores",
        ),
        (
            global_sort and own_masks,
            "makes its own masks, so it has no scores for global_sort; leave that out",
        ),
        (
            global_sort and masker.compare == "row",
            "ranks within rows, so it can't rank across layers; leave global_sort out",
        ),
        (
            global_sort and not masker.planner.ranks_across_layers,
            "refits one layer at a time, so it can't rank across layers; leave global_sort out",
        ),
        (
            masker.planner.needs_groups and not has_example,
            "must know which layers read each filter; pass dummy_input",
        ),
        (
            masker.sequential
            and not masker.planner.needs_groups
            and (global_sort or (is_structured and not own_masks)),
            "is sequential, so it must cut single weights, and can't rank across layers",
        ),
        (
            round_to > 1 and not is_structured,
            f"doesn't cut filters, so round_to={round_to} means nothing; leave that out",
        ),
        (
            is_gradual and not masker.planner.takes_sparsity,
            "takes no sparsity, so it can't follow a schedule; use OneshotPruner",
        ),
    ]
    for applies, reason in conflicts:
        if applies:
            raise ConfigError(f"{type(masker).__name__} {reason}")


def check_layers(masker: WeightMasker, wrappers: list[Wrapper]) -> None:
    """Raise if the masker can't prune the selected layers."""
    if masker.sequential and not _sources(masker, wrappers[:1]) <= {"inputs", "patches"}:
        raise ConfigError(
            f"{type(masker).__name__} is sequential, so its statistics must observe 'inputs' or "
            "'patches'"
        )
    misfits = {wrapper: why for wrapper in wrappers if (why := masker.planner.misfit(wrapper))}
    if misfits:
        first, why = next(iter(misfits.items()))
        raise ConfigError(
            f"{type(masker).__name__} can't prune {first.label!r} ({first.type}), which {why}; "
            f"change the entry, or {exclusion_hint(list(misfits))}"
        )
    check_fit(wrappers)


def warn_of_adapters(model: nn.Module, selection: Selection) -> None:
    """Warn if a pruned layer has an unmerged LoRA adapter, which would make it dense again."""
    pruned = {candidate.place.module for candidate, _ in selection.pruned}
    adapted = [
        name
        for name, module in model.named_modules()
        if has_unmerged_lora(module) and not pruned.isdisjoint(module.modules())
    ]
    if adapted:
        warn(
            f"{listing(adapted)}: an unmerged LoRA adapter adds a dense update to the pruned "
            "weight; merge it first (in peft, with merge_and_unload) to get a sparse layer"
        )


def check_training_gives_statistics(masker: WeightMasker, wrappers: Iterable[Wrapper]) -> None:
    """Raise if the masker needs the gradient of a frozen weight, which training won't compute."""
    for wrapper in wrappers:
        if "gradient" in _sources(masker, [wrapper]) and not wrapper.ref.tensor.requires_grad:
            raise ConfigError(
                f"{wrapper.label!r} is frozen, so training gives it no gradient; unfreeze it, "
                "exclude it, or pass calibration batches to compress()"
            )


def check_sharding(model: nn.Module, ranks: Ranks) -> None:
    """Raise if the model is sharded by FSDP1 or DeepSpeed, or with `process_group=False`."""
    is_flat = any("FullyShardedDataParallel" in type_names(module) for module in model.modules())
    if is_flat or any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise ConfigError(
            f"the model is sharded by {'FSDP1' if is_flat else 'DeepSpeed'}, whose flat buffers "
            "hide where each weight is; shard it with FSDP2, torch.distributed.fsdp.fully_shard"
        )
    if ranks.group is False:
        refuse_sharded(model, "its ranks must agree on the masks; leave process_group=False out")


def check_sharded_calibration(masker: WeightMasker, wrappers: Sequence[Wrapper]) -> None:
    """Raise if the model is sharded and the masker can't then use calibration batches."""
    remedy = "leave the calibration batches out, or call compress() before fully_shard"
    if masker.sequential:
        refuse_sharded(masker.model, f"this masker holds passes paused inside layers; {remedy}")
    if "gradient" in _sources(masker, wrappers[:1]):
        refuse_sharded(masker.model, f"then only optimizer steps give gradients; {remedy}")


def _sources(masker: WeightMasker, wrappers: Sequence[Wrapper]) -> set[str]:
    """Return the `observes` values of the masker's statistics, such as "inputs" or "gradient"."""
    return {kind(w).observes for kind in masker.statistics.values() for w in wrappers}


def checked_optimizer(optimizer: Any, model: nn.Module) -> Optimizer | None:
    if optimizer is None:
        return None
    values.check(optimizer, values.instance(Optimizer, "a torch optimizer or None"), "optimizer")
    if steps.parameter_ids(optimizer).isdisjoint(map(id, model.parameters())):
        raise ConfigError(
            "the optimizer holds none of this model's parameters; make it from model.parameters()"
        )
    return optimizer  # type: ignore[no-any-return]
