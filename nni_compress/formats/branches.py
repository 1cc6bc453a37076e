"""Finding where a model's code branches on its inputs' values, which a trace can't follow."""

from __future__ import annotations

import ast
import linecache
import re
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nni_compress.execution.batches import tensors_in
from nni_compress.execution.watching import Intercepting

_READS_VALUE = {"__bool__", "__int__", "__index__", "__float__", "item", "tolist", "numpy"}
_READS_SHAPE = re.compile(r"^(size|numel|__len__|_shape_as_tensor|new_.*|.*_like)$")
_OURS = tuple(f"{each}/" for each in (Path(torch.__file__).parent, Path(__file__).parents[1]))


def users_frame(frames: traceback.StackSummary) -> traceback.FrameSummary | None:
    """Return the innermost place in a stack that is in the model's own code."""
    start = next((i for i, frame in enumerate(frames) if frame.name == "forward"), len(frames))
    own = [frame for frame in frames[start:] if not frame.filename.startswith(_OURS)]
    return next((frame for frame in reversed(own) if not frame.filename.startswith("<eval")), None)


def name_of(frame: traceback.FrameSummary | None) -> str:
    return "the exporter" if frame is None else f"{Path(frame.filename).name}:{frame.lineno}"


def watching_values(inputs: Iterable[Tensor], lines: dict[str, None]) -> Intercepting:
    """Note in `lines` the code that reads a value from the inputs, unless it only checks it."""
    dependent = WeakIdKeyDictionary(dict.fromkeys(inputs, True))

    def watch(func: Any, args: Any, kwargs: Any) -> Any:
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if any(tensor in dependent for tensor in tensors_in((args, kwargs))):
            if name in _READS_VALUE:
                frame = users_frame(traceback.extract_stack())
                if frame is None or not _only_checks(frame):
                    lines[name_of(frame)] = None
            elif not _READS_SHAPE.match(name) and (name != "__get__" or isinstance(result, Tensor)):
                written = args[:1] if name == "__setitem__" else result
                dependent.update(dict.fromkeys(tensors_in(written), True))
        return result

    return Intercepting(watch)


def _only_checks(frame: traceback.FrameSummary) -> bool:
    """Tell whether a line is the condition of an `assert`, or of an `if` that only raises."""
    for node in ast.walk(ast.parse("".join(linecache.getlines(frame.filename)))):
        is_guard = isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)
        if isinstance(node, ast.Assert | ast.If) and (is_guard or isinstance(node, ast.Assert)):
            lines = range(node.test.lineno, (node.test.end_lineno or node.test.lineno) + 1)
            if frame.lineno in lines:
                return True
    return False
