"""Letting the dense and the compressed language model continue the same texts, for the report."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from nni_compress.execution.batches import device_of, split_labels, tensors_in
from nni_compress.execution.modes import evaluating
from nni_compress.experiment.job import Job

_TEXTS, _PROMPT_TOKENS, _NEW_TOKENS = 3, 16, 24


@torch.no_grad()
def generations(job: Job, models: Mapping[str, nn.Module]) -> list[dict[str, str]]:
    """Return the starts of a few test windows, each with every model's greedy sequel."""
    windows = next(tensors_in(split_labels(next(iter(job.data.test)))[0]))
    prompts = windows[:_TEXTS, : min(_PROMPT_TOKENS, windows.shape[1] // 2)]
    length, columns = prompts.shape[1], {"prompt": prompts}
    model: Any
    for side, model in models.items():
        with evaluating(model):
            columns[side] = model.generate(
                input_ids=(ids := prompts.to(device_of(model))),
                attention_mask=torch.ones_like(ids),
                max_new_tokens=min(_NEW_TOKENS, windows.shape[1] - length),
                do_sample=False,
                pad_token_id=job.processor.eos_token_id,
            )[:, length:]
    texts = (job.processor.batch_decode(ids, skip_special_tokens=True) for ids in columns.values())
    return [dict(zip(columns, row, strict=True)) for row in zip(*texts, strict=True)]
