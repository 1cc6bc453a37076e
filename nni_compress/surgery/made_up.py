"""Inputs for a model of transformers, where the caller has given none, and generating with one."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.execution.batches import fresh_example
from nni_compress.execution.modes import evaluating, keeping_random_state
from nni_compress.layers.pretrained import is_pretrained, quietly
from nni_compress.surgery import probes

_STEPS = 3  # the first fills the key-value cache, and the others read it


def made_up_input(model: nn.Module) -> dict[str, Any] | None:
    """Return keyword arguments that a model of transformers runs on, or None if we find none."""
    if is_pretrained(model):
        with keeping_random_state():
            torch.manual_seed(0)
            return next((each for each in _inputs_to_try(model) if probes.runs(model, each)), None)
    return None


def _inputs_to_try(model: Any) -> Iterator[dict[str, Any]]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    side = getattr(vision, "image_size", 224)
    image = getattr(vision, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side)
    frames = 2 * getattr(config, "max_source_positions", 50)
    ids = torch.randint(min(getattr(config.get_text_config(), "vocab_size", 2), 1000), (2, 9))
    known = {
        "input_ids": ids,
        "pixel_values": torch.randn(2, *image).to(model.dtype),
        "input_features": torch.randn(2, getattr(config, "num_mel_bins", 80), frames).to(
            model.dtype
        ),
        "input_values": torch.randn(2, 4000).to(model.dtype),
    }
    inputs = {name: value for name, value in known.items() if name in accepted}
    decoder = {"decoder_input_ids": ids[:, :5]} if "decoder_input_ids" in accepted else {}
    yield inputs | decoder
    if len(inputs) > 1 and model.main_input_name in inputs:
        yield {model.main_input_name: inputs[model.main_input_name]} | decoder


def generated_scores(model: Any, inputs: Mapping[str, Any], **options: Any) -> Tensor | None:
    """Return `[steps, tokens]`, the scores by which `generate` goes on from the first sample.

    The result is None if the model doesn't generate, or fails to.
    """
    if not (is_pretrained(model) and model.can_generate() and model.main_input_name in inputs):
        return None
    prompt = fresh_example(model, inputs[model.main_input_name][:1])
    options |= {"max_new_tokens": _STEPS, "min_new_tokens": _STEPS, "max_length": None}
    options |= {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    try:
        with evaluating(model), quietly(), warnings.catch_warnings(action="ignore"):
            result = model.generate(
                prompt, **options, output_scores=True, return_dict_in_generate=True
            )
        return torch.cat(result["scores"]).float()
    except Exception:  # a broken cache or setting fails with whatever error it runs into
        return None
