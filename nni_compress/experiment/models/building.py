"""Building a model from its built-in `name` or from the user's `factory`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.experiment.reading import user_code
from nni_compress.models import convnet, lenet5, lenet300

MODELS: dict[str, Callable[..., nn.Module]] = {f.__name__: f for f in (lenet300, lenet5, convnet)}


def build_model(spec: Mapping[str, Any], example: Any, classes: Callable[[], int]) -> nn.Module:
    """Build the model that a `model:` section gives by `name` or by `factory`.

    Args:
        example: The inputs of one batch, from which a built-in model takes its input shape.
        classes: Returns the number of classes. It is called only for a built-in model, since
            counting may need a pass over the training data.
    """
    arguments = spec.get("args", {})
    if "factory" in spec:
        factory = user_code.import_attribute(spec["factory"])
        model = user_code.call(factory, "the factory", arguments=arguments)
        if not isinstance(model, nn.Module):
            raise ConfigError(f"the factory returned a {type(model).__name__}, not an nn.Module")
    elif isinstance(example, Tensor):
        name = spec["name"]
        model = user_code.call(
            MODELS[name], name, example.shape[1:], classes(), arguments=arguments
        )
    else:
        raise ConfigError(f"{spec['name']} takes one tensor, but the data gives other inputs")
    return model  # type: ignore[no-any-return]
