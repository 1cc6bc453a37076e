"""How close a compressed model is to the dense one, in the measure that fits its output."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nni_compress.calibration.data import Calibration
from nni_compress.execution.batches import device_of, tensors_in
from nni_compress.execution.modes import evaluating
from nni_compress.execution.outputs import LOGITS, predictions
from nni_compress.execution.padding import real_tokens, without_padding
from nni_compress.layers.pretrained import pretrained_parts
from nni_compress.support.progress import progress

AGREEMENT, PERPLEXITY, COSINE, ERROR = "agreement", "perplexity_ratio", "cosine", "relative_error"
# For each measure: how to print it, and the range within which a model isn't badly damaged.
_MEASURES = {
    AGREEMENT: ("the same top class as the dense model for {:.1%}", 0.8, math.inf),
    PERPLEXITY: ("{:.3f} times the dense model's perplexity", 0, 1.5),
    COSINE: ("a mean cosine of {:.3f} to the dense model's embeddings", 0.9, math.inf),
    ERROR: ("a relative error of {:.3g} from the dense model's outputs", 0, 0.4),
}
_DETAILS = ("perplexity", "dense_perplexity", "kl_divergence", "agreement")
_EMBEDDING = re.compile(r"embed|hidden_state|pool")


@dataclass(frozen=True, repr=False)
class Fidelity:
    """How close a model is to the dense one. It prints as a sentence.

    Attributes:
        measure: `agreement` for classes, `perplexity_ratio` for a language model, `cosine` for
            embeddings, and otherwise `relative_error`.
        samples: The number of rows, or of tokens, that were compared.
        source: Which data those came from.
        details: For a language model, its `perplexity` and the `dense_perplexity`, the mean
            `kl_divergence` in nats, and the `agreement` on the likeliest next token.
    """

    measure: str
    value: float
    samples: int
    source: str
    details: Mapping[str, float] | None = field(default=None, compare=False)

    @property
    def is_damaged(self) -> bool:
        """Whether the model is so far from the dense one that few users would accept it."""
        _, low, high = _MEASURES[self.measure]
        return not low <= self.value <= high

    def __repr__(self) -> str:
        closeness = _MEASURES[self.measure][0].format(self.value)
        if self.details:
            closeness += (
                " ({perplexity:.4g} against {dense_perplexity:.4g}), a KL divergence of "
                "{kl_divergence:.3g}, and the same next token for {agreement:.1%}"
            ).format(**self.details)
        return f"{closeness}, on {self.samples:,} samples from {self.source}"


@torch.no_grad()
def measure_fidelity(
    model: nn.Module, dense: nn.Module, data: Calibration, source: str
) -> Fidelity:
    """Compare two models on some batches, leaving out any padding."""
    with evaluating(model), evaluating(dense):
        batches = progress(data.batches_on(device_of(dense)), "measuring fidelity")
        results = ((batch, data.run(model, batch), data.run(dense, batch)) for batch in batches)
        return compare_outputs(dense, results, source)


@torch.no_grad()
def compare_outputs(
    dense: nn.Module, results: Iterable[tuple[Any, Any, Any]], source: str
) -> Fidelity:
    """Return the fidelity, given each batch with a model's outputs and the dense model's."""
    measure, path, sums, samples = "", "", torch.zeros(()), 0
    for batch, *outputs in results:
        (actual, expected), arguments = map(predictions, outputs), _arguments(batch)
        if not measure:
            measure, path = _choose_measure(dense, expected, arguments)
        if measure == ERROR:
            for name, full in expected.items():
                ours, theirs = (without_padding(t.float(), arguments) for t in (actual[name], full))
                squares = torch.stack([(ours - theirs).square().sum(), theirs.square().sum()])
                sums = sums + squares.cpu().double()
            samples += len(torch.atleast_1d(expected[path]))
        else:
            values = _compare(measure, actual[path].float(), expected[path].float(), arguments)
            sums, samples = sums + values.cpu().double().sum(-1), samples + values.shape[-1]
    if measure == ERROR:
        return Fidelity(measure, math.sqrt(sums[0] / sums[1].clamp(min=1e-30)), samples, source)
    means = (sums / max(samples, 1)).tolist()
    if measure != PERPLEXITY:
        return Fidelity(measure, means, samples, source)  # type: ignore[arg-type]
    loss, dense_loss, divergence, agreement = means
    ratio, *both = (math.exp(min(each, 700)) for each in (loss - dense_loss, loss, dense_loss))
    details = dict(zip(_DETAILS, [*both, divergence, agreement], strict=True))
    return Fidelity(measure, ratio, samples, source, details)


def _arguments(batch: Any) -> Mapping[str, Any]:
    """Return the batch's inputs by name. Token ids that are passed by position get their name."""
    first = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if isinstance(first, Mapping):
        return first
    ids = next(tensors_in(first), None)
    return {} if ids is None or ids.is_floating_point() else {"input_ids": ids}


def _token_ids(arguments: Mapping[str, Any]) -> Any:
    return arguments.get("decoder_input_ids", arguments.get("input_ids"))


def _choose_measure(
    dense: nn.Module, outputs: Mapping[str, Tensor], arguments: Mapping[str, Any]
) -> tuple[str, str]:
    """Return the measure that fits these outputs, and the path of the one to compare."""
    if embeddings := [
        path for path, t in outputs.items() if _EMBEDDING.search(path) and t.ndim in (2, 3)
    ]:
        return COSINE, min(
            embeddings, key=lambda path: ("embed" not in path, "pool" in path, outputs[path].ndim)
        )
    path, output = next(iter(outputs.items()))
    if len(outputs) > 1 or output.ndim < 2:
        return ERROR, path
    if _predicts_next_token(dense, output, _token_ids(arguments)):
        return PERPLEXITY, path
    if output.ndim > 3:  # a score for each class at each pixel, or else an image
        return AGREEMENT if path == LOGITS and output.shape[1] > 1 else ERROR, path
    if output.shape[-1] == 1:
        return ERROR, path
    if path != LOGITS and (output.float().norm(dim=-1) - 1).abs().max() < 1e-2:
        return COSINE, path
    # An unnamed output is taken for logits if the last linear layer has that many outputs.
    heads = [layer.out_features for layer in dense.modules() if isinstance(layer, nn.Linear)]
    is_logits = path == LOGITS or (output.ndim == 2 and heads[-1:] == [output.shape[-1]])
    return AGREEMENT if is_logits else ERROR, path


def _predicts_next_token(model: nn.Module, logits: Tensor, ids: Any) -> bool:
    if (
        not isinstance(ids, Tensor)
        or ids.ndim != 2
        or logits.shape[:-1] != ids.shape
        or ids.shape[1] < 2
    ):
        return False
    if parts := pretrained_parts(model).values():
        return any(hasattr(part, "generate") for part in parts)
    tables = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
    return any(table.num_embeddings == logits.shape[-1] for table in tables)


def _compare(
    measure: str, actual: Tensor, expected: Tensor, arguments: Mapping[str, Any]
) -> Tensor:
    """Return one value for each sample, whose mean gives the measure.

    For a language model there are four rows: both losses, the divergence and the agreement.
    """
    if measure == PERPLEXITY:
        ids = _token_ids(arguments)
        real = real_tokens(arguments, "decoder", ids.shape)
        real = torch.ones_like(ids, dtype=torch.bool) if real is None else real.view(ids.shape)
        scored = real[:, :-1] & real[:, 1:]
        ours, theirs = (logits[:, :-1][scored].log_softmax(1) for logits in (actual, expected))
        losses = [
            F.nll_loss(p, ids[:, 1:][scored].long(), reduction="none") for p in (ours, theirs)
        ]
        agrees = ours.argmax(1) == theirs.argmax(1)
        divergence = (theirs - ours).mul_(theirs.exp_()).nansum(1)
        return torch.stack([*losses, divergence, agrees])
    if actual.ndim > 3:
        return (actual.argmax(1) == expected.argmax(1)).flatten()
    actual, expected = without_padding(actual, arguments), without_padding(expected, arguments)
    if measure == COSINE:
        return F.cosine_similarity(actual, expected, dim=-1).flatten()
    return (actual.argmax(-1) == expected.argmax(-1)).flatten()
