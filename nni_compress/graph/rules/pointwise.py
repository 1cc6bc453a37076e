"""Rules for element-wise operations, and for functions that create filled tensors."""

from __future__ import annotations

from nni_compress.execution.batches import tensors_in
from nni_compress.graph.call import Call
from nni_compress.graph.identities import State, along
from nni_compress.graph.record import Extent, Size
from nni_compress.graph.rules.broadcast import find_zeros, meet, operands
from nni_compress.graph.rules.registry import rule


@rule(
    """relu relu6 leaky_relu rrelu elu selu celu gelu silu mish sigmoid tanh hardtanh hardswish
    hardsigmoid hardshrink softshrink tanhshrink softplus softsign log_sigmoid threshold _threshold
    abs neg sign exp expm1 log log1p log2 sqrt rsqrt square reciprocal sin cos tan atan erf floor
    ceil round nan_to_num isnan isinf isfinite logical_not __invert__ __neg__ __abs__
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout
    clone detach data contiguous requires_grad float double half bfloat16 bool cpu cuda""",
    in_place=True,
)
def _unary(call: Call) -> None:
    call.label_output(call.labels(call.input))


@rule("to type type_as")
def _cast(call: Call) -> None:
    call.ignore(call.args, call.kwargs)
    if call.ref(call.output) is None:  # a no-op cast of a parameter returns the parameter itself
        call.label_output(call.labels(call.input))


@rule(
    """add sub subtract rsub div divide true_divide pow maximum minimum clamp clip clamp_min
    clamp_max lerp addcmul addcdiv where masked_fill eq ne gt ge lt le logical_and logical_or
    __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ __truediv__ __rtruediv__ __rdiv__
    __itruediv__ __pow__ __rpow__ __eq__ __ne__ __gt__ __ge__ __lt__ __le__ __and__ __or__""",
    in_place=True,
)
def elementwise(call: Call) -> None:
    """Merge the channels of all the tensor arguments, which broadcast against each other."""
    tensors = list(tensors_in((call.args, call.kwargs)))
    call.label_output(meet(call, operands(call, tensors, call.output.ndim)))


@rule("mul multiply __mul__ __rmul__ __imul__", in_place=True)
def _product(call: Call) -> None:
    """Like `elementwise`, but a channel that is zero in any factor is constant in the result."""
    parts = operands(call, list(tensors_in((call.args, call.kwargs))), call.output.ndim)
    for part in parts:
        if part.labels is not None:
            own = part.labels.reshape(part.labels.shape[part.labels.ndim - part.tensor.ndim :])
            marked = find_zeros(call, part.tensor, own)
            part.labels = None if marked is None else marked.reshape(part.labels.shape)
    call.label_output(meet(call, parts, is_product=True))


@rule("zeros_like ones_like full_like empty_like rand_like randn_like")
def _like(call: Call) -> None:
    call.label_output(call.varying(call.labels(call.input)))


@rule("zeros ones full empty new_zeros new_ones new_full new_empty")
def _filled(call: Call) -> None:
    """Label a new tensor along the last axis whose size is a module's attribute, if it has one.

    This lets an initial state such as `torch.zeros(batch, self.hidden_size)` shrink with its layer.
    """
    call.ignore(call.args)
    call.record.filled[call.output] = True
    # The `new_*` methods have a tensor as their first argument, and the sizes after it.
    sizes = call.args[call.name.startswith("new_") :] or [call.kwargs.get("size", ())]
    shape = sizes[0] if isinstance(sizes[0], tuple | list) else sizes
    dims = [dim for dim, size in enumerate(shape) if isinstance(size, Size) and size > 1]
    if dims:
        ids = call.ids.new(int(shape[dims[-1]]), State.VARYING)
        call.record.note_size(shape[dims[-1]], Extent(ids))
        call.label_output(along(ids, dims[-1], len(shape)))
