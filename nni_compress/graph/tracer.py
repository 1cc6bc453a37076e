"""Run a model on an example input, and apply a rule to each operation that it performs."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import fresh_example, run_example, tensors_in
from nni_compress.execution.modes import backend_disabled, evaluating, training_branches
from nni_compress.execution.outputs import output_tensors
from nni_compress.execution.precision import without_tf32
from nni_compress.execution.self_edits import edit_flags
from nni_compress.execution.tensors import TensorRef
from nni_compress.execution.torch_private import parameter_slots
from nni_compress.graph.call import Call
from nni_compress.graph.record import COUNTS_HEADS, IN_CONFIG, Marked, Record, Size
from nni_compress.graph.rules.experts import route
from nni_compress.graph.rules.layers import weighted_sum
from nni_compress.graph.rules.registry import Rule, name_of, rule_for_function, rule_for_layer
from nni_compress.layers.adapter import adapter_for, applies_weight, weights_of
from nni_compress.layers.layout import Kind
from nni_compress.layers.pretrained import config_of
from nni_compress.layers.routers import find_mixtures
from nni_compress.support.patching import patched

# Operations that return no tensor are normally ignored. These can't be, because they pass a
# tensor's values on to where labels can't follow.
_ESCAPES = {"numpy", "tolist", "__array__", "__dlpack__", "__setitem__"}


class _Tracer(TorchFunctionMode):
    """A mode that runs each torch operation as usual, and then applies its rule."""

    def __init__(self, record: Record, model: nn.Module) -> None:
        super().__init__()
        self._record = record
        self._scopes = [("", model)]
        self._routers = {each.router: partial(route, each) for each in find_mixtures(model)}
        self._paused = 0  # how many of the enclosing modules have a rule of their own

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if not self._paused:
            name = name_of(func)
            if name in _ESCAPES or next(tensors_in(output), None) is not None:
                call = Call(self._record, name, self._scopes[-1], args, kwargs, output)
                fallback = weighted_sum if applies_weight(name) else None
                _apply(rule_for_function(func) or fallback, call)
        return output

    @contextmanager
    def watching(self, name: str, module: nn.Module) -> Iterator[None]:
        """Hook `module`, so that the tracer knows when its `forward` is running.

        If the module's class has a rule, that rule is applied to the whole call, and the operations
        inside aren't traced.
        """
        rule = self._routers.get(module) or rule_for_layer(module)

        def enter(*_: Any) -> None:
            self._scopes.append((name, module))
            self._paused += rule is not None

        def leave(_: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any) -> None:
            if rule is not None and self._paused == 1:
                call = Call(
                    self._record, type(module).__name__, (name, module), args, kwargs, output
                )
                call.state = [*module.parameters(), *module.buffers()]
                _apply(rule, call)
            self._paused -= rule is not None
            self._scopes.pop()

        with (
            module.register_forward_pre_hook(enter),
            module.register_forward_hook(leave, with_kwargs=True, prepend=True),
        ):
            yield


def _apply(rule: Rule | None, call: Call) -> None:
    """Apply a rule to a call, and pin whatever it leaves out: everything, if there is no rule."""
    if rule is None:
        call.finish(f"there is no rule for {call.place}; see register_rule")
        return
    try:
        rule(call)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if not getattr(rule, "func", rule).__module__.startswith("nni_compress."):
            raise ConfigError(f"the rule for {call.place} failed: {error!r}") from error
        call.forget()  # a built-in rule met arguments that it doesn't support, so pin them
    call.finish(f"{call.place} needs them all")


@contextmanager
def _sizes_marked(name: str, module: nn.Module) -> Iterator[None]:
    """Temporarily replace the module's integer attributes by `Size`s.

    Its plain attributes are all restored afterwards, which also drops any that the run cached.
    Only a flag stays that tells of an edit which the run made to the weights.
    """
    attributes = vars(module)
    before = dict(attributes)
    for attribute, value in before.items():
        if type(value) is int:
            attributes[attribute] = Size.of(name, attribute, value)
        elif type(value) in (list, tuple) and value and all(type(item) is int for item in value):
            sizes = (Size.of(name, attribute, size, i) for i, size in enumerate(value))
            attributes[attribute] = type(value)(sizes)
    try:
        yield
    finally:
        flags = edit_flags(module)
        attributes.clear()
        attributes.update(before | flags)


@contextmanager
def _head_counts_marked(config: Any) -> Iterator[None]:
    """Temporarily replace the head counts in a config of transformers by `Marked` integers."""
    keys = vars(config)
    before = {key: n for key, n in keys.items() if type(n) is int and COUNTS_HEADS.search(key)}
    for key, count in before.items():
        keys[key] = Marked(count)
        keys[key].heads = frozenset([IN_CONFIG + key])
    try:
        yield
    finally:
        keys.update(before)


def trace(model: nn.Module, dummy_input: Any, tensors: Mapping[str, TensorRef]) -> Record:
    """Trace the model in eval mode, and then its training-mode branches if it may have any.

    The model's modes, buffers and gradients, and the random state, are left as they were.
    """
    record = Record(tensors)
    # Constants measured here may be folded into biases, so they mustn't be rounded to TF32.
    with evaluating(model), backend_disabled(torch.backends.cudnn), without_tf32():
        _run(model, dummy_input, record)
        if unreached(model, record) or any(map(_reads_training_flag, model.modules())):
            training_branches(model)
            try:
                _run(model, dummy_input, record)
            except Exception:  # training may need targets or a larger batch; use eval mode alone
                model.eval()
                record = Record(tensors)
                _run(model, dummy_input, record)
            else:
                record.has_training_path = True
    return record


def _reads_training_flag(module: nn.Module) -> bool:
    """Return whether a module has children, and non-torch methods that use `.training`."""
    if next(module.children(), None) is None:
        return False
    classes = (cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch."))
    methods = (
        inspect.unwrap(f) for cls in classes for f in vars(cls).values() if inspect.isfunction(f)
    )
    return any(
        "training" in method.__code__.co_names for method in methods if inspect.isfunction(method)
    )


def unreached(model: nn.Module, record: Record) -> list[str]:
    """Return the names of the layers whose weights no traced operation used."""
    return [
        name
        for name, module in model.named_modules()
        for weight in weights_of(module)
        if weight.kind in (Kind.FILTERS, Kind.RECURRENT)
        and (ref := record.refs.get(id(parameter_slots(module).get(weight.attribute)))) is not None
        and ref not in record.used
    ]


def _run(model: nn.Module, dummy_input: Any, record: Record) -> None:
    """Run the model once under the tracer, and pin the channels of its outputs."""
    tracer = _Tracer(record, model)
    example = fresh_example(model, dummy_input)
    record.given = set(map(id, tensors_in(example)))
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(_sizes_marked(name, module))
                stack.enter_context(tracer.watching(name, module))
                if forward := adapter_for(module).forward_of_any_width():
                    stack.enter_context(patched(module, "forward", forward))
                if (config := config_of(module)) is not None:
                    stack.enter_context(_head_counts_marked(config))
        with tracer:
            outputs = run_example(model, example)

    for tensor in output_tensors(outputs).values():
        why = "they are the model's output"
        if tensor in record.labels:
            record.ids.pin(record.labels[tensor], why)
        if tensor in record.summaries:
            record.ids.pin(*record.summaries[tensor])
        if tensor in record.produced_by:
            record.produced_by[tensor].readers += 1
        if id(tensor) in record.refs:
            record.fix(record.refs[id(tensor)], why)
