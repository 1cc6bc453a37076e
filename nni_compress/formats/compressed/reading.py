"""Reading the experts in a folder that transformers can't load, with `compressed-tensors`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from nni_compress.formats.compressed import experts
from nni_compress.formats.compressed.schemes import Scheme, Schemes
from nni_compress.support.extras import require

_OF_EXPERT = re.compile(r".*\.experts\.(?P<layer>\d+\.\w+)\.(?P<key>\w+)")


class StoredExperts:
    """The tensors of a folder, mapped from its files.

    Attributes:
        others: Those that aren't a single expert's.
    """

    def __init__(self, folder: Path, model: Any, schemes: Schemes) -> None:
        self._model, self._schemes = model, schemes
        self._layers: dict[str, dict[str, dict[str, Tensor]]] = {}
        self.others: dict[str, Tensor] = {}
        owners = {experts.target_of(name).removeprefix("re:"): name for name in schemes.stacks}
        for file in folder.glob("*.safetensors"):
            for name, tensor in load_file(file).items():
                found, layer = _OF_EXPERT.fullmatch(name), name.rpartition(".")[0]
                owner = found and next((o for p, o in owners.items() if re.match(p, layer)), None)
                if found and owner:
                    layers = self._layers.setdefault(owner, {})
                    layers.setdefault(found["layer"], {})[found["key"]] = tensor
                else:
                    self.others[name] = tensor

    def decoded(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each stacked weight as floats, with its name in the model."""
        names = experts.layer_names(self._model)
        for module, layers in self._layers.items():
            scheme = self._schemes.of.get(self._schemes.names_in(module)[0])
            weights = {layer: _decoded(own, scheme) for layer, own in layers.items()}
            for name in self._schemes.names_in(module):
                count = len(self._model.get_parameter(name))
                yield name, experts.stacked(weights, count, names[name.rpartition(".")[2]])


def _decoded(tensors: dict[str, Tensor], scheme: Scheme | None) -> Tensor:
    if scheme is not None:
        library = require("compressed_tensors", extra="compressed", purpose="checking experts")
        config = scheme.config()
        tensors = library.BaseCompressor.get_value_from_registry(config["format"]).decompress(
            tensors | {"weight_scale": tensors["weight_scale"].float()},
            library.quantization.QuantizationScheme(targets=[], **config),
        )
    return tensors["weight"]
