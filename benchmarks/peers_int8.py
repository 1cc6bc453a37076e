"""Other programs' own int8, each as its manual advises, and running their files."""

import copy
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import torch
from onnxruntime import quantization


class Named(dict):
    """Outputs by their names, as keys or as attributes."""

    __getattr__ = dict.get


class InOnnx:
    """An ONNX file that is called as its model is."""

    def __init__(self, path, threads=1):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(path, options)

    def __call__(self, x=None, **inputs):
        feed = {i.name: inputs.get(i.name, x).numpy() for i in self.session.get_inputs()}
        outputs = zip(self.session.get_outputs(), self.session.run(None, feed), strict=True)
        named = {each.name: torch.from_numpy(array) for each, array in outputs}
        return next(iter(named.values())) if len(named) == 1 else Named(named)


class InExecuTorch:
    """A `.pte` file that is called as its model is, on one thread."""

    _runtime = None

    def __init__(self, path):
        from executorch.extension.pybindings import portable_lib
        from executorch.runtime import Runtime

        if InExecuTorch._runtime is None:
            portable_lib._unsafe_reset_threadpool(1)  # noqa: SLF001
            InExecuTorch._runtime = Runtime.get()
        self.program = self._runtime.load_program(Path(path))
        self.method = self.program.load_method("forward")

    def __call__(self, *args, **kwargs):
        inputs = [each.contiguous() for each in (*args, *kwargs.values())]
        return self.method.execute(inputs)[0].clone()


class InOpenVino:
    """An ONNX file in OpenVINO, on one thread and in float32 where it isn't integers."""

    def __init__(self, path):
        import openvino

        core = openvino.Core()
        options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
        self.model = core.compile_model(core.read_model(Path(path).read_bytes()), "CPU", options)

    def __call__(self, x=None, **inputs):
        feed = {name: each.numpy() for name, each in inputs.items()} if inputs else x.numpy()
        return torch.from_numpy(self.model(feed)[0])


RUNNERS = {"onnxruntime": InOnnx, "executorch": InExecuTorch, "openvino": InOpenVino}


def onnxruntime_int8(dense, target, batches=None):
    """It is static with batches of images, and dynamic without."""
    prepared = target.with_suffix(".prepared.onnx")
    quantization.quant_pre_process(dense, prepared, skip_symbolic_shape=True)
    if batches is None:
        return quantization.quantize_dynamic(prepared, target)
    feeds = iter({"input": batch.numpy()} for batch in batches)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    return quantization.quantize_static(prepared, target, reader, **options)


@torch.no_grad()
def executorch_file(model, example, target, batches=None):
    """It is lowered to XNNPACK: in int8 with batches of images, and in float without."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e import quantize_pt2e

    if batches is not None:
        settings = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
        quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(settings)
        model = torch.export.export(copy.deepcopy(model), (example,)).module()
        model = quantize_pt2e.prepare_pt2e(model, quantizer)
        for image in torch.cat(batches):
            model(image[None])
        model = quantize_pt2e.convert_pt2e(model)
    program = torch.export.export(model, (example,))
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    target.write_bytes(lowered.to_executorch().buffer)
