"""Maskers, which decide what to prune. The built-in ones are exported here for subclassing."""

from nni_compress.maskers.activation import APoZMasker, MeanActivationMasker
from nni_compress.maskers.base import StructuredWeightMasker, WeightMasker
from nni_compress.maskers.calibrated.reap import ReapMasker
from nni_compress.maskers.calibrated.refit import RefitMasker
from nni_compress.maskers.calibrated.refit_filter import RefitFilterMasker
from nni_compress.maskers.calibrated.sparsegpt import SparseGPTMasker
from nni_compress.maskers.calibrated.wanda import WandaMasker
from nni_compress.maskers.fpgm import FPGMMasker
from nni_compress.maskers.level import LevelMasker
from nni_compress.maskers.nearly_diagonal import NearlyDiagonalMasker
from nni_compress.maskers.norm import L1Masker, L2Masker, LnMasker
from nni_compress.maskers.random import RandomFilterMasker, RandomMasker
from nni_compress.maskers.slim import SlimMasker
from nni_compress.maskers.taylor import TaylorFOMasker

__all__ = [
    "APoZMasker",
    "FPGMMasker",
    "L1Masker",
    "L2Masker",
    "LevelMasker",
    "LnMasker",
    "MeanActivationMasker",
    "NearlyDiagonalMasker",
    "RandomFilterMasker",
    "RandomMasker",
    "ReapMasker",
    "RefitFilterMasker",
    "RefitMasker",
    "SlimMasker",
    "SparseGPTMasker",
    "StructuredWeightMasker",
    "TaylorFOMasker",
    "WandaMasker",
    "WeightMasker",
]
