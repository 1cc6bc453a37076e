"""Our folders in vLLM's own code. `make test-vllm` runs these, in an environment that has it."""

import pytest
import torch

import nni_compress as nc
from tests.gguf_files.support import token_batches
from tests.served.support import SCHEMES, error, served, with_outliers

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::UserWarning")]

NAMES = {"int4": "WNA16", "int8": "W8A8Int8", "fp8": "W8A8Fp8"}
FAMILIES = ["llama", "llama-3", "qwen2", "qwen3", "phi3", "gpt_neox"]
FAMILIES += ["qwen3_moe", "qwen2_moe", "mixtral", "granitemoe"]
IDS = token_batches()[0][0, :8]


@pytest.fixture(scope="module")
def vllm():
    from tests.served import on_cpu

    return on_cpu


def model_of(name):
    return with_outliers(name, head_dim=32) if name != "gpt_neox" else with_outliers(name)


def distance(vllm, theirs, ours):
    """Return the least error of a token. In others, an activation may round the other way."""
    pairs = zip(vllm.logits_of(theirs, IDS)[1:], ours(IDS[None]).logits[0, 1:], strict=True)
    return min(error(*pair) for pair in pairs)


def schemes_in(vllm, model):
    """Return those of the layers that aren't routers."""
    layers = vllm.layers_of(model)
    return {vllm.scheme_of(layer) for name, layer in layers if not name.endswith("gate")}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", FAMILIES)
def test_every_layer_gets_its_scheme_and_the_logits_are_ours(vllm, name, scheme, tmp_path):
    small = served(model_of(name), **SCHEMES[scheme]).model
    assert "vllm" in nc.export_pretrained(small, tmp_path).runtimes
    with vllm.loaded(tmp_path) as model:
        experts = {f"{NAMES[scheme]}MoEMethod"} if "moe" in name or name == "mixtral" else set()
        assert schemes_in(vllm, model) == {NAMES[scheme], *experts}
        assert distance(vllm, model, small) < 1e-4


@pytest.mark.parametrize("name", ["llama-3", "qwen3_moe", "mixtral"])
def test_a_size_that_is_filled_with_several_schemes(vllm, name, tmp_path):
    dense, batches = model_of(name), token_batches()
    sizes = [nc.export_pretrained(served(dense, bits=b).model, tmp_path / str(b)) for b in (4, 8)]
    size = sum((each.folder / "model.safetensors").stat().st_size for each in sizes) // 2
    result = nc.auto_compress(dense, batches[0], batches, bytes=f"{size}B", runtime="vllm")
    assert {entry["format"] for entry in result.config_list} == {"int4", "int8"}
    nc.export_pretrained(result.model, tmp_path / "mixed")
    with vllm.loaded(tmp_path / "mixed") as model:
        assert distance(vllm, model, result.model) < 1e-4


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_excluded_blocks_stay_floats(vllm, name, tmp_path):
    config_list = [{"op_names": ["model.layers.0.*"], "exclude": True}]
    small = served(model_of(name), bits=4, config_list=config_list).model
    nc.export_pretrained(small, tmp_path)
    with vllm.loaded(tmp_path) as model:
        assert {"WNA16", "UnquantizedLinearMethod"} <= schemes_in(vllm, model)
        assert distance(vllm, model, small) < 1e-4


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", ["llama", "llama-3", "qwen3_moe", "granitemoe"])
@torch.no_grad()
def test_the_folder_of_a_model_for_torch_loads_too(vllm, name, bits, tmp_path):
    batches = token_batches()
    small = (result := nc.quantize(model_of(name), batches[0], batches, bits=bits)).model
    assert nc.export_pretrained(small, tmp_path).runtimes == ("transformers", "vllm")
    with vllm.loaded(tmp_path) as model:
        rounds = any(each.activations for each in result.report)
        assert distance(vllm, model, small) < (0.05 if rounds else 1e-4)


def test_a_folder_that_the_report_rules_out_is_refused(vllm, tmp_path):
    small = nc.quantize(model_of("llama"), IDS[None], bits=4, group_size=16).model
    assert "groups" in nc.export_pretrained(small, tmp_path).obstacles["vllm"]
    with pytest.raises(AssertionError, match="Group size"), vllm.loaded(tmp_path):
        pass
