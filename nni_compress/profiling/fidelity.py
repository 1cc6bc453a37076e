"""How close a compressed model is to the dense one, in the measure that fits its output."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nni_compress.calibration.data import Calibration
from nni_compress.execution.batches import device_of
from nni_compress.execution.modes import evaluating
from nni_compress.execution.outputs import LOGITS, predictions
from nni_compress.execution.padding import real_tokens, without_padding
from nni_compress.layers.pretrained import pretrained_parts
from nni_compress.profiling.distance import Distance, arguments_in, as_rows
from nni_compress.support.progress import progress

AGREEMENT, PERPLEXITY, COSINE, ERROR = "agreement", "perplexity_ratio", "cosine", "relative_error"
RANKS = "rank_correlation"
RISING = (AGREEMENT, COSINE, RANKS)  # these rise to 1 as a model gets closer


class _Measure(NamedTuple):
    """How to print a measure, and what a model that isn't badly damaged has of it and of `error`.

    `benchmarks/thresholds.py` shows what real tasks lose at these limits.
    """

    text: str
    low: float
    high: float
    most_error: float


_MEASURES = {
    AGREEMENT: _Measure("the same top class as the dense model for {:.1%}", 0.8, 1, 0.5),
    PERPLEXITY: _Measure("{:.3f} times the dense model's perplexity", 0, 1.5, math.inf),
    COSINE: _Measure("a mean cosine of {:.3f} to the dense model's embeddings", 0.9, math.inf, 0.2),
    RANKS: _Measure(
        "a rank correlation of {:.3f} with the dense model's scores", 0.9, math.inf, 0.4
    ),
    ERROR: _Measure("a relative error of {:.3g} from the dense model's outputs", 0, 0.4, 0.4),
}
_MOST_DIVERGENCE = math.log(_MEASURES[PERPLEXITY].high)
_ENOUGH_TO_RANK = 8
_DETAILS = ("perplexity", "dense_perplexity", "kl_divergence", "agreement")
_EMBEDDING = re.compile(r"embed|hidden_state|pool")


@dataclass(frozen=True, repr=False)
class Fidelity:
    """How close a model is to the dense one. It prints as a sentence.

    Attributes:
        measure: `agreement` for classes, `perplexity_ratio` for a language model, `cosine` for
            embeddings, `rank_correlation` for one score, and otherwise `relative_error`.
        samples: The number of rows, or of tokens, that were compared.
        source: Which data those came from.
        details: For a language model, its `perplexity` and the `dense_perplexity`, the mean
            `kl_divergence` in nats, and the `agreement` on the likeliest next token.
        error: For any other model, the norm of its outputs' error, over that of the dense outputs
            about their mean. A part that all samples share can't hide anything from it.
    """

    measure: str
    value: float
    samples: int
    source: str
    details: Mapping[str, float] | None = field(default=None, compare=False)
    error: float | None = field(default=None, compare=False)

    @property
    def is_damaged(self) -> bool:
        """Whether the model is so far from the dense one that few users would accept it."""
        _, low, high, most_error = _MEASURES[self.measure]
        return not (
            low <= self.value <= high
            and (self.error or 0) <= most_error
            and (self.details or {}).get("kl_divergence", 0) <= _MOST_DIVERGENCE
        )

    def __repr__(self) -> str:
        closeness = _MEASURES[self.measure].text.format(self.value)
        if self.details:
            closeness += (
                " ({perplexity:.4g} against {dense_perplexity:.4g}), a KL divergence of "
                "{kl_divergence:.3g}, and the same next token for {agreement:.1%}"
            ).format(**self.details)
        elif self.error is not None and self.measure != ERROR:
            closeness += f", and a relative error of {self.error:.3g}"
        return f"{closeness}, on {self.samples:,} samples from {self.source}"


def distance_of(fidelity: Fidelity) -> float:
    """Return a number that grows in proportion to the error, by which two models are compared."""
    if fidelity.details:
        return math.sqrt(max(fidelity.details["kl_divergence"], 0))
    assert fidelity.error is not None
    return fidelity.error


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
    measure, path, values, distance = "", "", list[Tensor](), Distance()
    for batch, *outputs in results:
        (actual, expected), arguments = map(predictions, outputs), arguments_in(batch)
        if not measure:
            measure, path = _choose_measure(dense, expected, arguments)
        for name in {ERROR: expected, PERPLEXITY: ()}.get(measure, [path]):
            distance.add(
                name, *(as_rows(name, each[name], arguments) for each in (actual, expected))
            )
        compared = _compare(measure, actual[path].float(), expected[path].float(), arguments)
        values.append(compared.cpu().double())
    joined, error = torch.cat(values, -1), distance.relative_error()
    samples = joined.shape[-1]
    if measure == ERROR or (measure == RANKS and samples < _ENOUGH_TO_RANK):
        return Fidelity(ERROR, error, samples, source, error=error)
    if measure == RANKS:
        return Fidelity(measure, _rank_correlation(joined), samples, source, error=error)
    means = joined.sum(-1) / max(samples, 1)
    if measure != PERPLEXITY:
        return Fidelity(measure, float(means), samples, source, error=error)
    loss, dense_loss, divergence, agreement = means.tolist()
    ratio, *both = (math.exp(min(each, 700)) for each in (loss - dense_loss, loss, dense_loss))
    details = dict(zip(_DETAILS, [*both, divergence, agreement], strict=True))
    return Fidelity(measure, ratio, samples, source, details)


def _rank_correlation(scores: Tensor) -> float:
    """Return Spearman's correlation of two rows. Equal scores share the mean of their ranks."""
    ordered = scores.sort().values
    ranks = torch.searchsorted(ordered, scores) + torch.searchsorted(ordered, scores, right=True)
    is_same_order = ranks[0].equal(ranks[1])  # even if all scores are equal
    return 1.0 if is_same_order else float(torch.corrcoef(ranks.double())[0, 1].nan_to_num())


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
    if len(outputs) > 1 or not output.ndim:
        return ERROR, path
    if output.ndim == 1 or (output.ndim < 4 and output.shape[-1] == 1):
        return RANKS, path
    if _predicts_next_token(dense, output, _token_ids(arguments)):
        return PERPLEXITY, path
    if output.ndim > 3:  # a score for each class at each pixel, or else an image
        return AGREEMENT if path == LOGITS and output.shape[1] > 1 else ERROR, path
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

    For a language model there are four rows: both losses, the divergence and the agreement. Scores
    are returned as they are, in a row for each model.
    """
    if measure == ERROR:  # only their number matters
        return torch.zeros(len(torch.atleast_1d(expected)))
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
    if measure == RANKS:
        return torch.stack([actual.flatten(), expected.flatten()])
    if measure == COSINE:
        return F.cosine_similarity(actual, expected, dim=-1).flatten()
    return (actual.argmax(-1) == expected.argmax(-1)).flatten()
