import copy
import io

import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.execution.batches import map_tensors, to_device
from tests import zoo
from tests.gpu.support import CPU, GPU, devices_of
from tests.quantizers.support import error
from tests.quantizers.test_qat import FOUR_BITS
from tests.support import assert_same, cnn, default, images, sgd, snapshot, train

pytestmark = pytest.mark.filterwarnings("ignore:.*(badly damaged|calibration gave it only)")


def with_batches(name):
    model = zoo.build(name)
    batches = [zoo.inputs_for(model, 8, 12, 32) for _ in range(6)]
    return zoo.enliven(model, batches[0]), batches


@pytest.mark.parametrize("bits", [4, 8])
def test_a_model_is_quantised_on_the_gpu_and_gives_the_same_on_the_cpu(bits):
    model, batches = cnn().to(GPU), [x for x, _ in images(8)]
    small = nc.quantize(model, batches[0], batches, bits=bits, activations="static").model
    assert small.conv2.weight.codes.is_cuda
    expected = small(batches[0].to(GPU)).cpu()
    torch.testing.assert_close(small.cpu()(batches[0]), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("algorithm", ["nearest", "gptq", "refit"])
@pytest.mark.parametrize("options", [{"bits": 4}, {"activations": "static"}], ids=str)
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "unet", "lstm"])
@torch.no_grad()
def test_rounding_is_as_good_as_on_the_cpu(name, options, algorithm, tmp_path):
    (model, (*batches, unseen)), errors = with_batches(name), []
    for device in (CPU, GPU):
        source = copy.deepcopy(model).to(device)
        small = nc.quantize(source, batches[0], batches, algorithm=algorithm, **options).model
        assert devices_of(small) == {device.type}
        outputs = zoo.run(small, to_device(unseen, device))
        errors.append(error(outputs.cpu(), zoo.run(model, unseen)))
    assert errors[1] < 1.2 * errors[0]
    nc.save(small, tmp_path / "file")
    loaded = nc.load(zoo.build(name).to(GPU), tmp_path / "file").eval()
    assert_same(zoo.run(loaded, to_device(unseen, GPU)), outputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["bert", "vit", "whisper", "unet"])
@torch.no_grad()
def test_the_defaults_work_in_each_precision(name, dtype):
    model, batches = with_batches(name)
    batches = map_tensors(lambda t: t.to(GPU, dtype if t.is_floating_point() else None), batches)
    result = nc.quantize(model.to(GPU, dtype), batches[0], batches[:5])
    for each in (result.model, nc.dequantize(result.model)):
        outputs = zoo.run(each, batches[5])
        assert (outputs.dtype, devices_of(each)) == (dtype, {"cuda"})
        assert error(outputs, zoo.run(model, batches[5])) < 0.1


@torch.no_grad()
def test_stacked_experts_are_rounded():
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    model = zoo.from_transformers("MixtralForCausalLM", zoo.SMALL | sizes).to(GPU).eval()
    batches = to_device([zoo.inputs_for(model, 8, 16) for _ in range(4)], GPU)
    small = nc.quantize(model, batches[0], batches[:3]).model
    assert small.model.layers[0].mlp.experts.down_proj.codes.is_cuda
    assert error(zoo.run(small, batches[3]), zoo.run(model, batches[3])) < 0.03


@pytest.mark.usefixtures("sparse_wins")
def test_a_model_from_the_gpu_gets_the_cpus_kernels(tmp_path):
    model, batches = nn.Sequential(nn.Linear(64, 256)).to(GPU), list(torch.randn(4, 128, 64))
    config = [default(0.8)[0] | {"block_shape": [1, 4]}]
    nc.finalize(nc.OneshotPruner(model, config, "refit").compress(batches))
    small = nc.quantize(model, batches[0], batches).model
    assert all("on the CPU" in row.note for row in nc.compile_sparse(small, batches[0]).report)
    nc.export_onnx(small, batches[0].to(GPU), tmp_path / "model.onnx")
    fast = nc.compile_sparse(small.cpu(), batches[0]).model
    assert fast[0].weight.mode.is_sparse
    on_cpu, on_gpu = (fast.to(device)(batches[1].to(device)) for device in (CPU, GPU))
    assert error(on_gpu.cpu(), on_cpu) < 0.01


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
def test_training_converts_to_what_was_simulated(dtype):
    model, data = cnn().to(GPU), to_device(images(8), GPU)
    quantizer = nc.QATQuantizer(model, FOUR_BITS, optimizer := sgd(model), dummy_input=data[0][0])
    quantizer.compress()
    for batch in data:
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            train(model, optimizer, [batch])
    with torch.no_grad():
        x = torch.randn(64, 4, 5, 5, device=GPU)
        simulated, converted = model.eval()(x), quantizer.convert().model
        assert error(converted(x), simulated) < error(quantizer.finalize()(x), simulated) / 5


@pytest.mark.parametrize("devices", [(GPU, GPU), (GPU, CPU), (CPU, GPU)], ids=str)
def test_training_resumes_on_either_device(devices):
    def started(device):
        model = cnn().to(device)
        quantizer = nc.QATQuantizer(model, FOUR_BITS, optimizer := sgd(model, lr=0.01))
        return quantizer.compress(), optimizer, quantizer

    first, second = map(started, devices)
    train(*first[:2], to_device(images(), devices[0]))
    torch.save([each.state_dict() for each in first], file := io.BytesIO())
    for each, state in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
        each.load_state_dict(state)
    for (model, optimizer, _), device in zip((first, second), devices, strict=True):
        train(model, optimizer, to_device(images(1, seed=1), device))
    states = [to_device(snapshot(each[0]), CPU) for each in (first, second)]
    torch.testing.assert_close(*states, atol=2e-3, rtol=0)
