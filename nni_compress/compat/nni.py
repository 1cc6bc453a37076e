"""NNI's names for things that have other names here, so that its scripts run."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from nni_compress import maskers
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import tensors_in
from nni_compress.profiling.profile import profile

ActivationAPoZRankFilterPrunerMasker = maskers.APoZMasker
ActivationMeanRankFilterPrunerMasker = maskers.MeanActivationMasker
FPGMPrunerMasker = maskers.FPGMMasker
L1FilterPrunerMasker = maskers.L1Masker
L2FilterPrunerMasker = maskers.L2Masker
LevelPrunerMasker = maskers.LevelMasker
SlimPrunerMasker = maskers.SlimMasker
TaylorFOWeightFilterPrunerMasker = maskers.TaylorFOMasker


def count_flops_params(
    model: nn.Module, x: Any, custom_ops: Any = None, verbose: bool = True, mode: str = "default"
) -> tuple[int, int, list[dict[str, Any]]]:
    """Return the MACs for one sample, the number of parameters, and a row for each layer.

    Args:
        x: An example input, or the shape of one.
        verbose: Whether to print the table of `profile`.
    """
    if custom_ops or mode != "default":
        raise ConfigError("only products are counted; leave custom_ops and mode out")
    if isinstance(x, tuple | list) and all(type(size) is int for size in x):
        x = torch.zeros(x, dtype=next(model.parameters()).dtype)
    report = profile(model, x)
    if verbose:
        print(report)
    batch = len(next(tensors_in(x)))
    rows = [
        {
            "name": row.name,
            "module_type": row.type,
            "flops": row.macs // batch,
            "params": row.params,
        }
        for row in report
    ]
    return report.macs // batch, report.params, rows
