"""Make PyTorch models smaller and faster. What is listed in `__all__` is the public interface."""

import logging as _logging

from nni_compress.calibration.statistic import Statistic
from nni_compress.compat import pickles as _pickles
from nni_compress.errors import ConfigError
from nni_compress.formats.executorch.export import export_executorch
from nni_compress.formats.gguf.export import export_gguf
from nni_compress.formats.load import load
from nni_compress.formats.onnx.export import export_onnx
from nni_compress.formats.pretrained import export_pretrained
from nni_compress.formats.save import save
from nni_compress.graph.rules.registry import register_rule
from nni_compress.maskers.base import StructuredWeightMasker, WeightMasker
from nni_compress.maskers.registry import register_masker
from nni_compress.offloaded.pruning import prune_by_block
from nni_compress.profiling.profile import profile
from nni_compress.pruners.agp import AGP_Pruner, AGPPruner
from nni_compress.pruners.base import Pruner
from nni_compress.pruners.export import apply_compression_results
from nni_compress.pruners.lottery import LotteryTicketPruner
from nni_compress.pruners.mask_set import finalize
from nni_compress.pruners.oneshot import (
    ActivationAPoZRankFilterPruner,
    ActivationMeanRankFilterPruner,
    FPGMPruner,
    L1FilterPruner,
    L2FilterPruner,
    LevelPruner,
    OneshotPruner,
    TaylorFOWeightFilterPruner,
)
from nni_compress.pruners.rotation import rotate_hidden
from nni_compress.pruners.slim import SlimPruner
from nni_compress.pruners.speedup import ModelSpeedup
from nni_compress.quantizers.qat import QAT_Quantizer, QATQuantizer
from nni_compress.quantizers.quantize import dequantize, quantize
from nni_compress.rounders.base import WeightRounder, register_rounder
from nni_compress.search.auto import auto_compress
from nni_compress.search.sensitivity import sensitivity
from nni_compress.sparse.compile import compile_sparse
from nni_compress.surgery.shrink import shrink
from nni_compress.surgery.vocabulary import trim_vocabulary
from nni_compress.training.recover import recover

_logging.getLogger(__name__).addHandler(_logging.NullHandler())
_pickles.register_old_paths()

__version__ = "0.2.0"

__all__ = [
    "AGPPruner",
    "AGP_Pruner",
    "ActivationAPoZRankFilterPruner",
    "ActivationMeanRankFilterPruner",
    "ConfigError",
    "FPGMPruner",
    "L1FilterPruner",
    "L2FilterPruner",
    "LevelPruner",
    "LotteryTicketPruner",
    "ModelSpeedup",
    "OneshotPruner",
    "Pruner",
    "QATQuantizer",
    "QAT_Quantizer",
    "SlimPruner",
    "Statistic",
    "StructuredWeightMasker",
    "TaylorFOWeightFilterPruner",
    "WeightMasker",
    "WeightRounder",
    "apply_compression_results",
    "auto_compress",
    "compile_sparse",
    "dequantize",
    "export_executorch",
    "export_gguf",
    "export_onnx",
    "export_pretrained",
    "finalize",
    "load",
    "profile",
    "prune_by_block",
    "quantize",
    "recover",
    "register_masker",
    "register_rounder",
    "register_rule",
    "rotate_hidden",
    "save",
    "sensitivity",
    "shrink",
    "trim_vocabulary",
]
