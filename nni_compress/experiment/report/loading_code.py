"""The Python lines that load a run's model, for each format that it was written in."""

from __future__ import annotations

import inspect
import keyword
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nni_compress import models
from nni_compress.errors import listing
from nni_compress.execution.batches import tensors_in
from nni_compress.experiment.job import Job
from nni_compress.experiment.models.pretrained import torchvision_arguments
from nni_compress.experiment.reading import user_code
from nni_compress.experiment.reading.secrets import without_secrets
from nni_compress.experiment.reading.sections import Spec
from nni_compress.formats.destination import ONNX_FILE
from nni_compress.quantized.swapping import places_of_weights


def loading_code(job: Job, spec: Spec, formats: Mapping[str, Path]) -> dict[str, str]:
    """Return a script for each format, given its path.

    It sets `model`, for ONNX `session`, or for ExecuTorch `method`. Those for llama.cpp and
    vLLM are lines for the shell.
    """
    paths, scripts = {name: repr(str(path.resolve())) for name, path in formats.items()}, {}
    if "safetensors" in formats:
        scripts["safetensors"] = [
            "import nni_compress",
            *(line for module in spec.get("imports", []) for line in _import(module)),
            *_secrets_to_add(job.model_section.get("args", {})),
            *_build_dense(job),
            f"model = nni_compress.load(model, {paths['safetensors']}).eval()",
        ]
    if "gguf" in formats:
        scripts["gguf"] = [shlex.join(["llama-server", "-m", str(formats["gguf"].resolve())])]
    if "onnx" in formats:
        scripts["onnx"] = [
            "import onnxruntime",
            f"session = onnxruntime.InferenceSession({paths['onnx']})",
        ]
    if "executorch" in formats:
        scripts["executorch"] = [
            "from executorch.runtime import Runtime",
            f"program = Runtime.get().load_program({paths['executorch']})",
            'method = program.load_method("forward")',
        ]
    if "pretrained_onnx" in formats:
        file = str(formats["pretrained_onnx"].resolve() / ONNX_FILE)
        session = f"session = onnxruntime.InferenceSession({file!r})"
        scripts["pretrained_onnx"] = ["import onnxruntime", session]
    if "pretrained" in formats:
        is_served = any(weight.mode.is_served for weight in places_of_weights(job.model))
        serve = shlex.join(["vllm", "serve", str(formats["pretrained"].resolve())])
        scripts["pretrained"] = [serve] if is_served else _from_pretrained(job, paths["pretrained"])
    return {name: "\n".join(dict.fromkeys(lines)) for name, lines in scripts.items()}


def _secrets_to_add(arguments: Mapping[str, Any]) -> list[str]:
    shown = without_secrets(arguments)
    keys = [key for key, value in arguments.items() if key not in shown or shown[key] != value]
    return [f"# The secret in {listing(keys)} is left out here."] if keys else []


def _build_dense(job: Job) -> list[str]:
    """Return lines that build `model` as the run did, before anything was cut."""
    section = without_secrets(job.model_section)
    arguments = section.get("args", {})
    if "timm" in section:
        call = _call("timm.create_model", section["timm"], keywords=arguments)
        return ["import timm", f"model = {call}"]
    if "torchvision" in section:
        # Published weights change how some of these models are built, so they are asked for again.
        weights, arguments = torchvision_arguments(section)
        arguments |= {"weights": weights.name} if section["pretrained"] else {}
        call = _call("torchvision.models.get_model", section["torchvision"], keywords=arguments)
        return ["import torchvision", f"model = {call}"]
    if "hf" in section:
        kind = type(job.architecture).__name__
        call = _call(f"transformers.{kind}.from_pretrained", section["hf"], keywords=arguments)
        lines, built = ["import transformers", f"model = {call}"], job.architecture
        config: Any = built.config
        # A classifier that is a decoder finds the end of a text by the token that the run chose.
        if kind.endswith("ForSequenceClassification"):
            pad = config.get_text_config().pad_token_id
            lines.append(f"model.config.get_text_config().pad_token_id = {pad}")
        return lines
    if "factory" in section:
        module, _, name = section["factory"].rpartition(":")
        return [*_import(module, name), f"model = {_call(name, keywords=arguments)}"]
    name, shape = section["name"], tuple(next(tensors_in(job.inputs)).shape[1:])
    call = _call(name, shape, job.data.count_classes(), keywords=arguments)
    return [*_import(models.__name__, name), f"model = {call}"]


def _from_pretrained(job: Job, path: str) -> list[str]:
    kind = type(job.model)
    if kind.__module__.startswith("transformers."):
        lines, name = ["import transformers"], f"transformers.{kind.__name__}"
    else:
        lines, name = _import(inspect.getfile(kind), kind.__name__), kind.__name__
    build = f"{name}.from_pretrained" if hasattr(kind, "from_pretrained") else name
    lines.append(f"model = {build}({path})")
    if job.processor is not None:
        is_tokenizer = hasattr(job.processor, "tokenize")
        other = "Processor" if hasattr(job.processor, "feature_extractor") else "ImageProcessor"
        variable, reader = ("tokenizer", "Tokenizer") if is_tokenizer else ("processor", other)
        lines.append(f"{variable} = transformers.Auto{reader}.from_pretrained({path})")
    return lines


def _import(module: str, attribute: str = "") -> list[str]:
    """Return lines that import a module by its name or its file, or one attribute of it."""
    lines, name = [], attribute.partition(".")[0]
    if module.endswith(".py"):
        root, parts = user_code.package_of(Path(module))
        lines = ["import sys", f"sys.path.insert(0, {str(root)!r})"]
        if not all(map(_is_name, parts)):
            run = f"runpy.run_path({module!r})"
            return [*lines, "import runpy", f"{name} = {run}[{name!r}]" if name else run]
        module = ".".join(parts)
    return [*lines, f"from {module} import {name}" if name else f"import {module}"]


def _call(function: str, *positional: Any, keywords: Mapping[str, Any]) -> str:
    named = (f"{k}={v!r}" if _is_name(k) else f"**{ ({k: v})!r}" for k, v in keywords.items())
    return f"{function}({', '.join([*map(repr, positional), *named])})"


def _is_name(word: str) -> bool:
    return word.isidentifier() and not keyword.iskeyword(word)
