"""Generate with a file from `export_onnx(..., cache=True)`. It needs only numpy and onnxruntime."""

from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession


def run(session, values):
    feed = {each.name: values[each.name] for each in session.get_inputs()}
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def generate(path, tokens, count, **source):
    """Add the `count` likeliest tokens to each row. `source` is the input of an encoder."""
    decoder, values = InferenceSession(path), dict(source)
    if source:
        values |= run(InferenceSession(Path(path).with_suffix(".encoder.onnx")), source)
    for each in decoder.get_inputs():
        if each.name.startswith("past_key_values"):  # the cache starts empty
            _, heads, _, width = each.shape
            values[each.name] = np.zeros((len(tokens), heads, 0, width), np.float32)

    seen = 0
    for _ in range(count):
        values["input_ids"] = values["decoder_input_ids"] = tokens[:, seen:]
        values["position_ids"] = np.tile(np.arange(seen, tokens.shape[1]), (len(tokens), 1))
        if not source:
            values["attention_mask"] = np.ones_like(tokens)
        outputs, seen = run(decoder, values), tokens.shape[1]
        values |= {name.replace("present", "past_key_values"): x for name, x in outputs.items()}
        tokens = np.hstack([tokens, outputs["logits"][:, -1:].argmax(-1)])
    return tokens
