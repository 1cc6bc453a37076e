"""Making the configs of transformers models follow their shrunk weights."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn

from nni_compress.execution.tensors import join
from nni_compress.layers.config_sizes import ConfigSizes, config_fits, shapes_of
from nni_compress.layers.dropped import DroppedBranch
from nni_compress.layers.pretrained import pretrained_parts
from nni_compress.surgery import history
from nni_compress.surgery.edits import SetAlignmentHeads, SetConfig


def is_resized(model: nn.Module) -> bool:
    return any(
        history.DENSE.of(each) or history.DROPS.of(each) or isinstance(each, DroppedBranch)
        for each in model.modules()
    )


def config_edits(model: nn.Module) -> list[SetConfig]:
    """Return the edits with which each config builds exactly its model, where there are such."""
    edits = []
    for name, part in pretrained_parts(model).items():
        if is_resized(part):
            sizes, shapes = ConfigSizes(part), shapes_of(part)
            if sizes.shapes_with(changes := sizes.smallest_holding(shapes)) == shapes:
                edits += [SetConfig(name, key, value) for key, value in changes.items()]
    return edits


def unexpressed_parts(model: nn.Module) -> list[str]:
    """Return the names of the shrunk transformers models whose config would build another."""
    parts = pretrained_parts(model).items()
    return [name for name, part in parts if is_resized(part) and not config_fits(part)]


def alignment_edits(
    model: nn.Module, kept_outputs: Callable[[str], Tensor | None]
) -> list[SetAlignmentHeads]:
    """Renumber the heads of cross-attention from which Whisper computes the times of words.

    If all of those are cut, every head in the later half of the layers is used, which is what
    Whisper does for a model that names none.

    Args:
        model: The model before it is shrunk.
        kept_outputs: Returns which of a layer's outputs stay, given the layer's name.
    """
    edits = []
    for name, part in pretrained_parts(model).items():
        if not (
            pairs := getattr(getattr(part, "generation_config", None), "alignment_heads", None)
        ):
            continue
        kept = []
        for path, attention in part.named_modules(prefix=name):
            if (
                path.endswith(".encoder_attn")
                and (flags := kept_outputs(join(path, "q_proj"))) is not None
            ):
                kept.append(flags[:: vars(attention)["head_dim"]].tolist())
        if not all(map(all, kept)):
            left = [[layer, sum(kept[layer][:head])] for layer, head in pairs if kept[layer][head]]
            later = range(len(kept) // 2, len(kept))
            every = [[layer, head] for layer in later for head in range(sum(kept[layer]))]
            edits.append(SetAlignmentHeads(name, left or every))
    return edits
