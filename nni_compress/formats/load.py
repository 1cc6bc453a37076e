"""Reading a saved model into a freshly built dense one. All is checked before anything changes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.execution.models import GUARDS, structural_copy, unwrap
from nni_compress.execution.self_edits import edit_flags
from nni_compress.execution.tensors import TensorRef, index_tensors, join
from nni_compress.execution.torch_private import child_slots
from nni_compress.formats import coding, quantized
from nni_compress.formats.fit_check import MisfitError, check_fit
from nni_compress.formats.manifest import Manifest, dense_shapes, edits_of
from nni_compress.formats.model_file import ModelFile, read_model_file
from nni_compress.kernels.sparse import layers as sparse
from nni_compress.layers.obstacles import refuse_quantized
from nni_compress.layers.per_channel import running_affine
from nni_compress.layers.routers import skip_masked_experts
from nni_compress.quantized.points import RoundActivation
from nni_compress.quantized.swapping import make_quantized
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.support.files import PathLike
from nni_compress.surgery import history
from nni_compress.surgery.edits import (
    DropBranch,
    DropModule,
    Edit,
    FoldNorm,
    KeepTokens,
    ResizeTensor,
    SetAlignmentHeads,
    SetAttribute,
    SetConfig,
    Surgery,
    locate,
    weight_folds,
)

_Model = TypeVar("_Model", bound=nn.Module)


def load(model: _Model, path: PathLike) -> _Model:
    """Give a model the shapes, sizes, ties and values that `save` wrote, and return it.

    Args:
        model: A model built as the original was before pruning, perhaps on the meta device. It is
            changed in place, and takes the file's dtypes. After an error it is as it was. If the
            saved model came from `compile_sparse`, the same layers become sparse where they can.

    Examples:
        >>> model = nn.Linear(8, 4)
        >>> nc.save(model, "model.safetensors")
        >>> torch.equal(nc.load(nn.Linear(8, 4), "model.safetensors").weight, model.weight)
        True
    """
    file = read_model_file(path)
    load_file(model, file, path)
    return _with_sparse_layers(model, file.manifest)


def load_file(model: nn.Module, file: ModelFile, path: PathLike) -> None:
    """Load a file that is in memory. No layer becomes a sparse one, so a float model can train.

    Args:
        path: What messages call the file.
    """
    model = unwrap(model)
    if any(vars(module).get(GUARDS) for module in model.modules()):
        raise ConfigError("the model is being pruned; load into a fresh one, or finalize it first")
    refuse_quantized(model, "loading")
    if sparse.sparse_names(model):
        raise ConfigError("the model comes from compile_sparse; load into a fresh, dense one")
    try:
        preview, restructuring = _rehearse(model, file.manifest)
        names = check_fit(preview, file.manifest)
    except MisfitError as error:
        raise ConfigError(f"{str(path)!r} is for another architecture: {error}") from None
    try:
        tensors, integers = _decode(file, names, index_tensors(preview))
    except ValueError as error:
        raise ConfigError(f"{str(path)!r} is damaged: in one tensor, {error}") from None

    Surgery(restructuring).in_place(model)
    tokens = edits_of(file.manifest, "keep_tokens")
    edits: list[Edit] = [KeepTokens(e["name"], e["kept"], e["dense"]) for e in tokens]
    edits += _write_tensors(model, file.manifest, tensors)
    edits += [SetAttribute(e["name"], e["value"]) for e in edits_of(file.manifest, "set_attribute")]
    for edit in edits_of(file.manifest, "set_config"):
        edits.append(SetConfig(edit["name"], edit["key"], edit["value"]))
    for edit in edits_of(file.manifest, "set_alignment_heads"):
        edits.append(SetAlignmentHeads(edit["name"], edit["value"]))
    Surgery(edits).in_place(model)
    _note_history(model, file.manifest, tensors)
    _set_flags(model, file.manifest)
    skip_masked_experts(model)
    if integers:
        index = index_tensors(model)
        for name, weight in integers.items():
            nn.Module.to(weight, index[name].tensor.device)
        make_quantized(model, integers)


def _rehearse(model: nn.Module, manifest: Manifest) -> tuple[nn.Module, list[Edit]]:
    """Return the model as it will be after the drops and folds that it needs, and those edits.

    They are tried on a copy that shares the model's tensors, so the model doesn't change.
    """
    drops = edits_of(manifest, "drop_module")
    folded = {edit["name"] for edit in edits_of(manifest, "fold_weight")}
    norms = [edit["name"] for edit in edits_of(manifest, "fold_norm")]
    branches = [DropBranch(e["name"], e["outputs"]) for e in edits_of(manifest, "drop_branch")]
    points = [RoundActivation(e["name"], e["side"]) for e in edits_of(manifest, "round_activation")]
    if not (drops or folded or norms or branches or points):
        return model, []
    model = structural_copy(model)
    edits: list[Edit] = []
    for edit in drops:
        try:
            parent, child = locate(model, edit["name"])
        except AttributeError:
            raise MisfitError(f"it drops {edit['name']!r}, which the model lacks") from None
        # With fewer children, the model was built from a config that has the new depth already.
        if len(child_slots(parent)) == edit["children"] and child in child_slots(parent):
            edits.append(DropModule(edit["name"]))
            Surgery(edits[-1:]).apply(model)
    if unknown := {each.name for each in branches} - {n for n, _ in model.named_modules() if n}:
        raise MisfitError(f"it drops {min(unknown)!r}, which the model lacks")
    model = Surgery(branches).apply(model)
    folds: list[Edit] = [fold for fold in weight_folds(model) if fold.name in folded]
    modules = dict(model.named_modules())
    folds += [FoldNorm(name) for name in norms if name in modules and running_affine(modules[name])]
    model = Surgery(folds).apply(model)
    if unknown := {each.name for each in points} - dict(model.named_modules()).keys():
        raise MisfitError(f"it rounds the activations of {min(unknown)!r}, which the model lacks")
    return Surgery(points).apply(model), [*edits, *branches, *folds, *points]


def _decode(
    file: ModelFile, names: list[str], index: Mapping[str, TensorRef]
) -> tuple[dict[str, Tensor], dict[str, QuantizedWeight]]:
    """Return the tensors, with a placeholder for each quantised weight, and those weights."""
    tensors, integers = {}, {}
    for name in names:
        entry = file.manifest["tensors"][name]
        if entry["coding"] == quantized.CODING:
            integers[name] = quantized.decode(entry, file.parts_of(name))
            tensors[name] = value = quantized.placeholder(integers[name])
        else:
            tensors[name] = value = coding.decode_entry(entry, file.parts_of(name))
        is_float = name not in index or index[name].tensor.is_floating_point()
        if is_float != value.is_floating_point():
            raise ValueError(f"{name!r}, the type is {value.dtype}")
    return tensors, integers


def _write_tensors(
    model: nn.Module, manifest: Manifest, tensors: Mapping[str, Tensor]
) -> list[Edit]:
    """Copy each value that fits into the model's own tensor, and return edits for the others.

    Copying keeps an optimizer valid that already holds the model's parameters.
    """
    index = index_tensors(model)
    edits: list[Edit] = []
    taken: set[TensorRef] = set()
    for name, value in tensors.items():
        names = [name, *manifest["tensors"][name].get("tied", [])]
        refs = {index[each] for each in names if each in index}
        old = (
            index[name].tensor if name in index else locate(model, name)[0].get_parameter("weight")
        )
        is_alike = name in index and (old.shape, old.dtype) == (value.shape, value.dtype)
        if is_alike and not old.is_meta and len(refs) == 1 and refs.isdisjoint(taken):
            old.detach().copy_(value)
        else:
            edits.append(ResizeTensor(name, value if old.is_meta else value.to(old.device), names))
        taken |= refs
    return edits


def _note_history(model: nn.Module, manifest: Manifest, tensors: Mapping[str, Tensor]) -> None:
    """Note the dense sizes even on a model that was built shrunk, so that it saves the same."""
    for name, shape in dense_shapes(manifest).items():
        if name in tensors:
            history.note_dense(*locate(model, name), shape)
    for edit in edits_of(manifest, "set_attribute"):
        history.note_dense(*locate(model, edit["name"]), edit["dense"])
    for edit in edits_of(manifest, "set_config"):
        history.note_config(model.get_submodule(edit["name"]), edit["key"], edit["value"])
    for edit in edits_of(manifest, "drop_module"):
        history.note_drop(*locate(model, edit["name"]), edit["children"])


def _set_flags(model: nn.Module, manifest: Manifest) -> None:
    """Tell the model which of its own edits the stored weights have had. No other flag is set."""
    stored = {edit["name"]: edit["value"] for edit in edits_of(manifest, "set_flag")}
    for path, module in model.named_modules() if stored else ():
        for flag, is_set in edit_flags(module).items():
            setattr(module, flag, stored.get(join(path, flag), is_set))


def _with_sparse_layers(model: _Model, manifest: Manifest) -> _Model:
    names = {edit["name"] for edit in edits_of(manifest, "replace_module")}
    layers = {
        module: sparse.SparseLayer(module)
        for name, module in unwrap(model).named_modules()
        if name in names and sparse.is_candidate(module) and not sparse.obstacle(module)
    }
    return sparse.make_sparse(model, layers) if layers else model
