"""The base class of layer adapters, and finding the adapter for a module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from nni_compress.execution.torch_private import buffer_slots, parameter_slots
from nni_compress.layers.calls import LayerCall, LayerInput, ModuleCall
from nni_compress.layers.layout import Kind, WeightLayout

_BY_TYPE_NAME: dict[str, type[LayerAdapter]] = {}
_BY_FUNCTION_NAME: dict[str, type[LayerAdapter]] = {}
_NAMELESS: list[type[LayerAdapter]] = []


class LayerAdapter:
    """All that we know about one type of layer. An instance describes one module.

    Defining a subclass registers it. The base class describes a module of unknown type: if that
    has a `weight`, it can be masked by name, but nothing is known of its channels.

    Attributes:
        type_names: The names of the classes that it describes, along with their subclasses. They
            are names so that we needn't import transformers, and so that a quantised class of the
            same name is selected and then refused, instead of being left dense in silence. An
            adapter without names is offered every module, and recognises its own in `fits`.
        function_names: The torch functions that apply its weight, which `parse_call` understands.
        is_matrix: Whether each output is a weighted sum of inputs, so that it can be refitted.
        runs_children: Whether it uses its children's weights without calling the children.
        hides_calls: Whether it applies its weights in a way that no single torch function shows.
            Its `input_of` must then work before `forward` has run.
        input_sizes: The module's attributes that hold its number of input channels.
        output_sizes: Those that hold its number of output channels.
    """

    type_names: ClassVar[Sequence[str]] = ()
    function_names: ClassVar[Sequence[str]] = ()
    kind: ClassVar[Kind] = Kind.OTHER
    is_matrix: ClassVar[bool] = False
    runs_children: ClassVar[bool] = False
    hides_calls: ClassVar[bool] = False
    input_sizes: ClassVar[Sequence[str]] = ()
    output_sizes: ClassVar[Sequence[str]] = ()

    def __init_subclass__(cls) -> None:
        _BY_TYPE_NAME.update(dict.fromkeys(vars(cls).get("type_names", ()), cls))
        _BY_FUNCTION_NAME.update(dict.fromkeys(vars(cls).get("function_names", ()), cls))
        if not cls.type_names:
            _NAMELESS.append(cls)

    def __init__(self, module: Any) -> None:
        self.module = module

    def fits(self) -> bool:
        """Tell whether the module really is this type. A container may just share its name."""
        return self.holds_weight()

    def holds_weight(self) -> bool:
        """Tell whether the module has a `weight` of its own, be it usable or not."""
        module = self.module
        if nn.utils.parametrize.is_parametrized(module, "weight"):
            return True  # we don't compute it, since that changes the state of a spectral norm
        if self.kind is Kind.OTHER and "weight" in buffer_slots(module):
            return False  # such as the class weights of a loss
        weight = getattr(module, "weight", None)
        if weight is None or isinstance(weight, nn.Module | float | int):
            return False
        # A LoRA layer has a property that returns the weight of the layer that it wraps.
        is_borrowed = any(weight is parameter for parameter in module.parameters())
        return "weight" in parameter_slots(module) or not is_borrowed

    def weights(self) -> list[WeightLayout]:
        """Return the layout of each weight that the module holds itself."""
        if not self.holds_weight():
            return []
        return [WeightLayout("weight", self.kind, self.present("bias"))]

    def present(self, attribute: str) -> str | None:
        """Return `attribute` if the module has a parameter of that name, and otherwise None."""
        return attribute if parameter_slots(self.module).get(attribute) is not None else None

    def sizes(self) -> dict[str, int]:
        """Return what the size attributes should be for the present shapes of the tensors.

        It may name attributes that this module doesn't have; those are ignored.
        """
        weight = parameter_slots(self.module).get("weight")
        if weight is None or weight.ndim < 2:
            return {}
        (layout,) = self.weights()
        sizes = dict.fromkeys(self.input_sizes, layout.inputs.size(weight.shape))
        return sizes | dict.fromkeys(self.output_sizes, layout.outputs.size(weight.shape))

    def after_edit(self, model: nn.Module, *, is_resized: bool) -> None:
        """Repair the module after tensors in it were replaced, and its sizes were updated."""

    def forward_of_any_width(self) -> Any:
        """Return the `forward` that `after_edit` gives it, if its own can't bear a cut."""
        return None

    def expose_products(self, model: nn.Module) -> None:
        """Make the module apply each weight by a plain product, which a quantised one can take."""

    def channels_last(self, activation: Tensor) -> Tensor:
        """Move the channels of the layer's input or output to the last dimension."""
        return activation

    def input_of(self, attribute: str, call: ModuleCall) -> LayerInput:
        """Return what the weight called `attribute` was applied to, in one call of the module."""
        return LayerInput(self.channels_last(call.first_argument))

    def output_of(self, attribute: str, call: ModuleCall) -> Tensor:
        """Return what that weight produced, bias included."""
        output: Tensor = call.result
        return output

    def macs(self, call: ModuleCall) -> int | None:
        """Return the multiply-accumulates of one call, or None if torch's FLOP counter is right."""
        return None

    @staticmethod
    def parse_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LayerCall | None:
        """Read a call of one of `function_names`. Return None if it isn't a plain layer."""
        raise NotImplementedError


def type_names(module: nn.Module) -> list[str]:
    """Return the names of the module's class and of its bases, nearest first."""
    return [cls.__name__ for cls in type(module).__mro__ if cls not in (nn.Module, object)]


def adapter_for(module: nn.Module) -> LayerAdapter:
    """Return the adapter of the module's class, or of its nearest base that has one."""
    for name in type_names(module):
        if name in _BY_TYPE_NAME and (adapter := _BY_TYPE_NAME[name](module)).fits():
            return adapter
    offers = (kind(module) for kind in _NAMELESS)
    return next((adapter for adapter in offers if adapter.fits()), None) or LayerAdapter(module)


def kind_of(module: nn.Module) -> Kind:
    return adapter_for(module).kind


def weights_of(module: nn.Module) -> list[WeightLayout]:
    return adapter_for(module).weights()


def size_attributes(module: nn.Module) -> dict[str, int]:
    """Return what the module's size attributes should be for the present shapes of its tensors."""
    sizes = adapter_for(module).sizes()
    return {name: size for name, size in sizes.items() if name in vars(module)}


def standard_type(module: nn.Module) -> str | None:
    """Return the known layer type that the module is or derives from, such as `Conv2d`."""
    return next(
        (name for name in type_names(module) if name in adapter_for(module).type_names), None
    )


def has_own_forward(module: nn.Module) -> bool:
    """Tell whether a subclass of one of torch's plain layers overrides how it is called."""
    plain = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    return any(isinstance(module, c) and type(module).forward is not c.forward for c in plain)


def host_of(model: nn.Module, name: str) -> nn.Module:
    """Return the module whose `forward` applies a layer's weights. That is usually the layer."""
    parent = model.get_submodule(name.rpartition(".")[0])
    return parent if adapter_for(parent).runs_children else model.get_submodule(name)


def applies_weight(function_name: str) -> bool:
    """Tell whether an adapter knows the torch function of this name."""
    return function_name in _BY_FUNCTION_NAME


def parse_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LayerCall | None:
    """Read a call of the torch function `name`. Return None unless it applies a layer's weight."""
    return _BY_FUNCTION_NAME[name].parse_call(name, args, kwargs) if applies_weight(name) else None
