"""The old paths of classes that users have pickled.

A pickle names each class by its module. When such a class moves, its old path is listed here, so
that `pickle` and `torch.load` still find it. Stored results name the built-in models likewise.
"""

from __future__ import annotations

import importlib
import sys
from contextlib import suppress
from types import ModuleType

from nni_compress import models
from nni_compress.kernels.sparse.layers import SparseLayer
from nni_compress.layers.layout import Axis, Kind, WeightLayout
from nni_compress.layers.shrunk_attention import ShrunkMultiheadAttention
from nni_compress.offloaded.pruning import BlockPruningReport
from nni_compress.profiling.profile import LayerProfile, Profile
from nni_compress.quantized.mode import Mode
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.sparse.compile import LayerChoice, SparseReport
from nni_compress.surgery.report import GroupReport, Result, ShrinkReport

_MOVED: dict[str, object] = {
    "attention.ShrunkMultiheadAttention": ShrunkMultiheadAttention,
    "deploy.profile.LayerProfile": LayerProfile,
    "deploy.profile.Profile": Profile,
    "deploy.result.GroupReport": GroupReport,
    "deploy.result.Result": Result,
    "deploy.result.ShrinkReport": ShrinkReport,
    "deploy.sparse.compile.LayerChoice": LayerChoice,
    "deploy.sparse.compile.SparseReport": SparseReport,
    "deploy.sparse.layers.SparseLayer": SparseLayer,
    **{f"experiment.models.{name}": getattr(models, name) for name in models.__all__},
    "kernels.integer.matrix.Mode": Mode,
    "kernels.integer.weight.QuantizedWeight": QuantizedWeight,
    "layers.Axis": Axis,
    "layers.Kind": Kind,
    "layers.Weight": WeightLayout,
    "pruners.by_block.BlockPruningReport": BlockPruningReport,
    "pruners.compile_sparse.LayerChoice": LayerChoice,
    "pruners.compile_sparse.SparseReport": SparseReport,
}


def register_old_paths() -> None:
    """Make each moved class importable from its old module, which is created if it is gone."""
    for path, moved in _MOVED.items():
        module, _, name = f"nni_compress.{path}".rpartition(".")
        setattr(_module(module), name, moved)


def _module(name: str) -> ModuleType:
    with suppress(ModuleNotFoundError):
        return importlib.import_module(name)
    _module(name.rpartition(".")[0])
    return sys.modules.setdefault(name, ModuleType(name))
