"""vLLM, which serves language models on GPUs from the folders of `export_pretrained`."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.execution.models import structural_copy
from nni_compress.formats import pretrained
from nni_compress.formats.compressed import vllm
from nni_compress.layers.weight import LayerWeight
from nni_compress.number_formats.base import Format
from nni_compress.number_formats.fp8 import Fp8
from nni_compress.number_formats.int4 import Int4
from nni_compress.number_formats.int8 import Int8
from nni_compress.rounders.grid import Constraint
from nni_compress.runtimes.base import Runtime
from nni_compress.runtimes.positive_scales import PositiveScales
from nni_compress.surgery.pretrained_config import unexpressed_parts

_ROOM = 1 + 2**-8  # with this, rounding to bfloat16 never makes a scale smaller than it was


class ServedScales(PositiveScales):
    """Scales that are positive, and exact in bfloat16, to which loaders cast them.

    Marlin and Machete would take either sign, but vLLM also picks kernels from other packages.
    """

    def fit(self, format: Format, weight: Tensor, importance: Tensor | None) -> Tensor:
        scales = super().fit(format, weight, importance)
        return (scales if format.group_size else scales * _ROOM).bfloat16().float()


class Vllm(Runtime):
    name = "vllm"
    activations = ("dynamic",)
    runs_text = has_only_fast_groups = is_served = True
    limit_of_size = "No weight has under four bits, and the embedding and the head stay floats"

    def check_installed(self) -> None:
        pretrained.require_compressed_tensors()

    def prepared(self, model: nn.Module, tokenizer: Any) -> nn.Module:
        """Widths that no config can express are padded now, to be rounded as they will ship."""
        if not vllm.is_decoder(model):
            raise ConfigError(
                "runtime='vllm' is for the causal language models of transformers, and this is a "
                f"{type(model).__name__}"
            )
        if unexpressed_parts(model):
            model = pretrained.fit_config(twin := structural_copy(model), "", twin, None)
        layers = (m for n, m in model.named_modules() if not vllm.is_read_as_float(f"{n}.weight"))
        if not any(map(vllm.has_layout, layers)):
            raise ConfigError(
                "no layer of this model can be quantised for vLLM. That takes experts and plain "
                f"nn.Linear whose inputs are a multiple of {min(vllm.GROUP_SIZES)}, and not "
                "GPT-2's Conv1D or Falcon's own class"
            )
        return model

    def keeps_float(self, layer: LayerWeight) -> bool:
        return vllm.is_read_as_float(layer.tensor_fqn) or not vllm.has_layout(layer.module)

    def fused_name(self, name: str) -> str:
        return vllm.fused_name(name)

    def choices(self, inputs: int) -> list[Format]:
        return [*(Int4(size) for size in vllm.GROUP_SIZES if inputs % size == 0), Int8()]

    def takes_group(self, size: int) -> bool:
        return size in vllm.GROUP_SIZES

    def constraint(self, format: Format, layer: LayerWeight, *, rounds_input: bool) -> Constraint:
        return ServedScales()

    def file_size(self, model: nn.Module, tokenizer: Any = None) -> int:
        return pretrained.folder_size(model, tokenizer)

    def named_formats(self) -> list[type[Format]]:
        return [*self.own_formats(), Fp8]
