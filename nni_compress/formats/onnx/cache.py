"""The step of generation of a transformers model, with its key-value cache as plain tensors.

An encoder-decoder model becomes two files. The encoder runs once, and gives each layer's keys and
values for cross-attention. The decoder takes those at every step.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.execution.closeness import difference, tolerance
from nni_compress.formats.onnx.axes import BATCH, LARGE, DynamicAxes, spec_of
from nni_compress.formats.spec import ExportSpec, Sizes, Tensors
from nni_compress.layers.pretrained import is_pretrained

PAST, PRESENT, CROSS = "past_key_values", "present", "cross"
_MASK, _DECODER_IDS = "attention_mask", "decoder_input_ids"
_NEW, _OLD, _SOURCE = "sequence", "past_sequence", "encoder_sequence"


def cached_specs(model: Any, example: Any, dynamic_axes: DynamicAxes) -> dict[str, ExportSpec]:
    """Return what to export, by what each file's name has before its suffix."""
    if not (is_pretrained(model) and hasattr(model, "generate")):
        raise ConfigError(
            f"cache=True needs a model of transformers that generates, and this is a "
            f"{type(model).__name__}"
        )
    if not isinstance(example, Mapping):
        example = {model.main_input_name: example if isinstance(example, Tensor) else example[0]}
    if not model.config.is_encoder_decoder:
        return {"": _Decoder(model, None).spec()}

    def encode(model: nn.Module, inputs: Mapping[str, Any]) -> Tensors:
        first = next(iter(inputs.values()))
        start = torch.zeros(first.shape[0], 1, dtype=torch.long)
        outputs = model(**inputs, decoder_input_ids=start, use_cache=True)
        cache = getattr(outputs, _cache_name(model))
        return _tensors_of(cache.cross_attention_cache, CROSS)

    source = {name: value for name, value in example.items() if not name.startswith("decoder")}
    encoder = spec_of(model, source, dynamic_axes, encode)
    return {"": _Decoder(model, encoder).spec(), ".encoder": encoder}


class _Decoder:
    """One step: the new tokens and the past go in, and the logits and the longer cache come out."""

    def __init__(self, model: Any, encoder: ExportSpec | None) -> None:
        self._model, self._encoder = model, encoder
        self._ids = "input_ids" if encoder is None else _DECODER_IDS
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters

    def spec(self) -> ExportSpec:
        sizes = {BATCH: 2, _NEW: 3, _OLD: 4}
        trials = {BATCH: [1, 3, 5], _NEW: [1, 2, 4, LARGE], _OLD: [0, 1, 2, 5, LARGE]}
        if self._encoder is not None and "sequence" in self._encoder.sizes:
            sizes[_SOURCE] = self._encoder.sizes["sequence"]
            trials[_SOURCE] = self._encoder.trials["sequence"]
        try:
            self._check_against_whole_sequence(sizes)
        except (AttributeError, TypeError, IndexError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"the state of a {type(self._model).__name__} isn't a plain key-value cache "
                f"({error!s:.100}); export it without cache=True"
            ) from error

        lengths = {PAST: (2, _OLD), CROSS: (2, _SOURCE), self._ids: (1, _NEW)}
        lengths["position_ids"] = 1, _NEW
        lengths[_MASK] = 1, "total_sequence" if self._encoder is None else _SOURCE
        dims = {}
        for name in self._inputs_at(sizes):
            dim, axis = lengths[name.partition(".")[0]]
            dims[name, 0] = BATCH
            if axis != _SOURCE or axis in sizes:
                dims[name, dim] = axis
        required = frozenset([_NEW, _OLD])
        return ExportSpec(self._model, self._step, self._inputs_at, dims, sizes, trials, required)

    def _step(self, inputs: Tensors) -> Tensors:
        from transformers import EncoderDecoderCache
        from transformers.modeling_outputs import BaseModelOutput

        given: dict[str, Any] = {name: value for name, value in inputs.items() if "." not in name}
        own = given[_cache_name(self._model)] = _cache_from(inputs, PAST)
        if self._encoder is not None:
            both = EncoderDecoderCache(own, _cache_from(inputs, CROSS))
            given[_cache_name(self._model)] = both
            # With its keys and values given, only the shape of the encoder's output matters.
            keys, width = inputs[f"{CROSS}.0.key"], self._model.config.hidden_size
            unused: Any = keys.new_zeros(keys.shape[0], keys.shape[2], width)
            given["encoder_outputs"] = BaseModelOutput(unused)
        logits = self._model(**given, use_cache=True).logits
        return {"logits": logits, **_tensors_of(own, PRESENT)}

    def _whole(self, sizes: Sizes) -> Tensors:
        """Return inputs in which all tokens are new. The first row starts with padding."""
        shape = sizes[BATCH], sizes[_OLD] + sizes[_NEW]
        vocabulary = self._model.get_output_embeddings().out_features
        ids = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))
        if self._encoder is not None:
            source = self._source(sizes)
            mask = {_MASK: source[_MASK]} if _MASK in source else {}
            return {self._ids: ids, **mask, **self._encoder.run(source)}
        mask = {_MASK: torch.ones_like(ids)}
        mask[_MASK][0, 0] = sizes[_OLD] < 2
        positions = {"position_ids": (mask[_MASK].cumsum(1) - 1).clamp(min=0)}
        return {self._ids: ids, **mask, **(positions if self._takes_positions else {})}

    def _source(self, sizes: Sizes) -> Tensors:
        assert self._encoder is not None
        length = {"sequence": sizes[_SOURCE]} if _SOURCE in sizes else {}
        return self._encoder.inputs_at({BATCH: sizes[BATCH], **length})

    @torch.no_grad()
    def _inputs_at(self, sizes: Sizes) -> Tensors:
        inputs, old = self._whole(sizes), sizes[_OLD]
        cache = {name: value for name, value in self._step(inputs).items() if "." in name}
        for name in inputs.keys() & {self._ids, "position_ids"}:
            inputs[name] = inputs[name][:, old:].contiguous()
        past = {
            name.replace(PRESENT, PAST): t[:, :, :old].contiguous() for name, t in cache.items()
        }
        return inputs | past

    @torch.no_grad()
    def _check_against_whole_sequence(self, sizes: Sizes) -> None:
        """Make sure that these tensors are all the state that the model keeps between steps."""
        whole = {name: value for name, value in self._whole(sizes).items() if "." not in name}
        source = {} if self._encoder is None else self._source(sizes)
        expected = self._model(**source | whole).logits[:, sizes[_OLD] :]
        actual = self._step(self._inputs_at(sizes))["logits"]
        if difference(actual, expected) > tolerance(expected):
            raise ValueError("a step gives other logits than the whole sequence")


def _cache_name(model: nn.Module) -> str:
    """Return what the model calls its cache, which transformers renamed during version 5."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else PAST


def _tensors_of(cache: Any, prefix: str) -> Tensors:
    return {
        f"{prefix}.{index}.{part}": tensor
        for index, layer in enumerate(cache.layers)
        for part, tensor in (("key", layer.keys), ("value", layer.values))
    }


def _cache_from(tensors: Tensors, prefix: str) -> Any:
    from transformers import DynamicCache

    cache: Any = DynamicCache()
    for index in range(sum(name.startswith(f"{prefix}.") for name in tensors) // 2):
        keys, values = (tensors[f"{prefix}.{index}.{part}"] for part in ("key", "value"))
        cache.update(keys, values, index)
        # `update` has joined them to an empty tensor, which ONNX can't express.
        cache.layers[index].keys, cache.layers[index].values = keys, values
    return cache
