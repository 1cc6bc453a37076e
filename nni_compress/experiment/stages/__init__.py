"""The stages of an experiment. They use the same interface that Python users have."""

from nni_compress.experiment.stages.base import Stage
from nni_compress.experiment.stages.prune import PruneStage
from nni_compress.experiment.stages.qat import QATStage
from nni_compress.experiment.stages.single_call import (
    AutoStage,
    QuantizeStage,
    RecoverStage,
    ShrinkStage,
    SparseStage,
)
from nni_compress.experiment.stages.train import TrainStage

STAGES: dict[str, type[Stage]] = {
    "train": TrainStage,
    "prune": PruneStage,
    "auto": AutoStage,
    "shrink": ShrinkStage,
    "recover": RecoverStage,
    "quantize": QuantizeStage,
    "qat": QATStage,
    "compile_sparse": SparseStage,
}
