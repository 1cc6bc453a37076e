"""The programs that a compressed model is deployed on. Each is a class in a file of its own."""

from nni_compress.runtimes import executorch, llama_cpp, onnxruntime, torch, vllm  # noqa: F401
from nni_compress.runtimes.base import RUNTIMES, Runtime, find_runtime

__all__ = ["RUNTIMES", "Runtime", "find_runtime"]
