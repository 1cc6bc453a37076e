"""The old paths of classes that users have pickled.

A pickle names each class by its module. When such a class moves, its old path is listed here, so
that `pickle` and `torch.load` still find it.
"""

from __future__ import annotations

import sys
from types import ModuleType

from nni_compress.kernels.sparse.layers import SparseLayer
from nni_compress.layers.layout import Axis, Kind, WeightLayout
from nni_compress.layers.shrunk_attention import ShrunkMultiheadAttention
from nni_compress.profiling.profile import LayerProfile, Profile
from nni_compress.pruners.compile_sparse import LayerChoice, SparseReport
from nni_compress.quantized.mode import Mode
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.surgery.report import GroupReport, Result, ShrinkReport

_MOVED: dict[str, type] = {
    "attention.ShrunkMultiheadAttention": ShrunkMultiheadAttention,
    "deploy.profile.LayerProfile": LayerProfile,
    "deploy.profile.Profile": Profile,
    "deploy.result.GroupReport": GroupReport,
    "deploy.result.Result": Result,
    "deploy.result.ShrinkReport": ShrinkReport,
    "deploy.sparse.compile.LayerChoice": LayerChoice,
    "deploy.sparse.compile.SparseReport": SparseReport,
    "deploy.sparse.layers.SparseLayer": SparseLayer,
    "kernels.integer.matrix.Mode": Mode,
    "kernels.integer.weight.QuantizedWeight": QuantizedWeight,
    "layers.Axis": Axis,
    "layers.Kind": Kind,
    "layers.Weight": WeightLayout,
}


def register_old_paths() -> None:
    """Make each moved class importable from its old module, which is created if it is gone."""
    for path, moved in _MOVED.items():
        *parts, name = f"nni_compress.{path}".split(".")
        for depth in range(2, len(parts) + 1):
            module_name = ".".join(parts[:depth])
            module = sys.modules.setdefault(module_name, ModuleType(module_name))
        setattr(module, name, moved)
