"""A model's tensors, under GGUF's names and with their rows in llama.cpp's order."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError, listing
from nni_compress.execution.offloading import offloaded_tensors
from nni_compress.execution.tensors import Place, index_tensors
from nni_compress.formats.gguf.architectures import ARCHITECTURES, Architecture, head_width
from nni_compress.layers.adapter import weights_of
from nni_compress.layers.blocks import is_inside
from nni_compress.layers.config_sizes import skeleton
from nni_compress.layers.dropped import DroppedBranch
from nni_compress.layers.layout import Axis, StackedAxis
from nni_compress.number_formats.ggml import BlockFormat
from nni_compress.quantized.weight import QuantizedWeight

# For each of GGUF's names, what transformers calls that module, outside the blocks or in one.
_MODULES = {
    "token_embd": "embed_tokens embed_in wte",
    "position_embd": "wpe",
    "output_norm": "norm final_layer_norm ln_f",
    "output": "lm_head embed_out",
    "attn_norm": "input_layernorm ln_1",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj attn.c_attn attention.query_key_value",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj attn.c_proj attention.dense",
    "ffn_norm": "post_attention_layernorm pre_feedforward_layernorm ln_2",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj mlp.gate_up_proj mlp.c_fc mlp.dense_h_to_4h",
    "ffn_down": "mlp.down_proj mlp.c_proj mlp.dense_4h_to_h",
    "ffn_gate_inp": "mlp.gate block_sparse_moe.router",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj block_sparse_moe.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj block_sparse_moe.experts.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_NAMES = {module: name for name, modules in _MODULES.items() for module in modules.split()}
_PARTS = re.compile(
    r"""(?: .*? \. (?P<block> \d+ ) \.   # the path to a block
          | .* \. (?= \w+ \. \w+ $ ) )?  # or else to a module outside the blocks
        (?P<module> .+? ) (?: \. (?P<kind> weight | bias ) )?  # stacked experts have no kind""",
    re.VERBOSE,
)
_FLOATS = {torch.float16: "F16", torch.bfloat16: "BF16"}
_GEMMA_27B = 62  # for so many blocks, llama.cpp takes the width of a head to be another


@dataclass(frozen=True)
class FileTensor:
    """One tensor of the file, which is read from the model only when it is asked for.

    Attributes:
        shape: With the inputs last.
        source: A quantised weight, or what reads floats that have a row for each output. It is None
            for the zeros that stand for a dropped branch.
        rows: Which of the source's rows it has, if not all in their order.
    """

    name: str
    shape: tuple[int, ...]
    source: QuantizedWeight | Callable[[], Tensor] | None
    dtype: torch.dtype = torch.float32
    rows: Tensor | None = None

    @property
    def type(self) -> str:
        """What GGUF calls its format."""
        if isinstance(self.source, QuantizedWeight):
            return self.source.format.name.upper()
        if self.source is None and may_quantize(self.name, self.shape) and not self.shape[-1] % 32:
            return "Q4_0"
        return _FLOATS.get(self.dtype, "F32")

    def packed(self) -> Tensor | None:
        """Return its bytes, with a row for each output, or None if they are all zero."""
        if isinstance(weight := self.source, QuantizedWeight):
            assert isinstance(weight.format, BlockFormat)
            return self._chosen(weight.format.blocks(weight.codes, weight.scales))
        return None if weight is None else self.values().to(self.dtype).view(torch.uint8)

    def values(self, some: slice = slice(None)) -> Tensor:
        """Return some of its rows in float32, as the model computes with them."""
        rows = torch.arange(torch.Size(self.shape[:-1]).numel())[some]
        if isinstance(weight := self.source, QuantizedWeight):
            rows = (rows if self.rows is None else self.rows[rows]).to(weight.device)
            return weight.decoded_rows(rows).cpu()
        if weight is None:
            return torch.zeros(len(rows), self.shape[-1])
        return self._chosen(weight()).reshape(-1, self.shape[-1])[some].float().contiguous()

    def _chosen(self, rows: Tensor) -> Tensor:
        return rows.cpu() if self.rows is None else rows.cpu()[self.rows]


def may_quantize(name: str, shape: tuple[int, ...]) -> bool:
    """Routers stay in float32, as vectors do: a small error would choose other experts."""
    return len(shape) > 1 and "gate_inp" not in name


def stays_float(name: str) -> bool:
    """Tell by a weight's name in transformers whether it is a router's, or not in the file."""
    unused = [module for each in ARCHITECTURES.values() for module in each.unused]
    parts = _PARTS.fullmatch(name)
    return is_inside(name, unused) or "gate_inp" in _NAMES.get(parts["module"] if parts else "", "")


def file_name(name: str, architecture: Architecture) -> str | None:
    """Return GGUF's name for a tensor, or None if it isn't part of the language model."""
    if is_inside(name, architecture.unused):
        return None
    parts = _PARTS.fullmatch(name)
    if not parts or not (own := (_NAMES | dict(architecture.names)).get(parts["module"])):
        raise ConfigError(f"GGUF has no place for {name!r}")
    return (
        f"blk.{parts['block']}." if parts["block"] else ""
    ) + f"{own}.{parts['kind'] or 'weight'}"


def check_names(model: Any, architecture: Architecture) -> nn.Module:
    """Return the model as its config builds it, on the meta device, if it has the same weights."""
    if (built := skeleton(model, {})) is None:
        raise ConfigError(f"a {type(model).__name__} can't be built from its config")
    wanted, own = _weights(built).keys(), _weights(model).keys()
    dropped = [name for name, each in model.named_modules() if isinstance(each, DroppedBranch)]
    if extra := sorted(own - wanted):
        raise ConfigError(f"GGUF has no place for {listing(extra)}")
    if missing := [name for name in sorted(wanted - own) if not is_inside(name, dropped)]:
        raise ConfigError(
            f"the model lacks {listing(missing)}, as when another library has quantised it; "
            "start from the float model"
        )
    for name in wanted:
        file_name(name, architecture)
    return built


def _weights(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    quantized = {name: module for name, module in modules if _is_quantized(module)}
    return dict(model.named_parameters(remove_duplicate=False)) | quantized


def _has_tied_head(model: Any, readers: Mapping[str, Callable[[], Tensor]]) -> bool:
    """Offloading unties them, so their values tell."""
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    if head is table or not readers:
        return head is table
    names = {id(each): name for name, each in model.named_parameters()}
    first, second = (readers.get(names[id(each)], each.detach)().cpu() for each in (table, head))
    return first.equal(second)


def file_tensors(model: Any, architecture: Architecture) -> Iterator[FileTensor]:
    """Yield the tensors that the model's config asks for. Its own must have those shapes."""
    config, readers = model.config.get_text_config(), offloaded_tensors(model)
    built, own = check_names(model, architecture), _weights(model)
    omits_head = not architecture.needs_head and _has_tied_head(model, readers)
    places = {p.name: p for ref in index_tensors(built).values() for p in ref.places}
    for name, blank in _weights(built).items():
        target = file_name(name, architecture)
        if target is None or (target == "output.weight" and omits_head):
            continue
        value = own.get(name)
        if value is not None and value.shape != blank.shape:
            raise ConfigError(
                f"{name!r} is {list(value.shape)}, and llama.cpp needs {list(blank.shape)}; "
                'quantise with runtime="llama.cpp", which first pads all blocks to one width'
            )
        tensor = _file_tensor(target, places[name], value, readers.get(name))
        yield from _rearranged(tensor, architecture, config)


def _is_quantized(module: nn.Module) -> bool:
    return isinstance(module, QuantizedWeight)


def _file_tensor(
    name: str, place: Place, value: Any, read: Callable[[], Tensor] | None
) -> FileTensor:
    layouts = (each for each in weights_of(place.module) if each.attribute == place.attribute)
    outputs = Axis(0) if place.tensor.ndim < 2 else next((x.outputs for x in layouts), Axis(0))
    shape = tuple(outputs.first(place.tensor).shape)
    if isinstance(outputs, StackedAxis):
        shape = outputs.groups, shape[0] // outputs.groups, shape[1]
    if value is None:
        return FileTensor(name, shape, None)
    if not _is_quantized(value):
        dtype = (
            value.dtype if may_quantize(name, shape) and value.dtype in _FLOATS else torch.float32
        )
        return FileTensor(name, shape, lambda: outputs.first((read or value.detach)()), dtype)
    is_exact = isinstance(value.format, BlockFormat) and (
        value.mode.shares_format or not value.mode.activations
    )
    if not is_exact or not may_quantize(name, shape):
        raise ConfigError(
            f"llama.cpp can't run {place.name!r} as it is quantised, in {value.format.name}; "
            'quantise the float model with runtime="llama.cpp"'
        )
    return FileTensor(name, shape, value)


def _rearranged(
    tensor: FileTensor, architecture: Architecture, config: Any
) -> Iterator[FileTensor]:
    """Yield the tensor as llama.cpp's code for the architecture takes it."""
    role, width = tensor.name.split(".")[-2], head_width(config)
    count = torch.Size(tensor.shape[:-1] or tensor.shape).numel()
    rows = torch.arange(count)
    if role == "ffn_gate_up_exps":
        experts, outputs, inputs = tensor.shape
        for half, own in zip(("gate", "up"), rows.view(experts, 2, -1).unbind(1), strict=True):
            name = tensor.name.replace("gate_up", half)
            yield replace(
                tensor, name=name, shape=(experts, outputs // 2, inputs), rows=own.flatten()
            )
    elif role in ("attn_q", "attn_k") and architecture.pairs_neighbours:
        yield replace(tensor, rows=rows.view(-1, 2, width // 2).mT.flatten())
    elif role == "attn_qkv" and architecture.name == "gptneox":  # it keeps each head's together
        yield replace(tensor, rows=rows.view(-1, 3, width).transpose(0, 1).flatten())
    elif role == "ffn_gate_inp_shexp":
        yield replace(tensor, shape=tensor.shape[1:])
    elif role.endswith("norm") and architecture.norm_offset and tensor.source is not None:
        gain = _query_gain(config) if role == "attn_q_norm" else 1
        yield replace(tensor, source=lambda: (tensor.values()[0] + architecture.norm_offset) * gain)
    else:
        yield tensor


def _query_gain(config: Any) -> float:
    """Return what makes up for the scale that llama.cpp gives Gemma's queries, whatever its own."""
    is_largest = config.num_hidden_layers == _GEMMA_27B
    assumed = config.hidden_size // config.num_attention_heads if is_largest else head_width(config)
    return float((assumed / config.query_pre_attn_scalar) ** 0.5)
