"""Models from torchvision and transformers compute here what they do in their own libraries."""

import pytest
import torch
import torchvision
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import nni_compress as nc
from nni_compress.experiment.data.table import Row
from nni_compress.experiment.data.texts import Texts, read_windows
from nni_compress.experiment.models.pretrained import LIBRARIES
from nni_compress.experiment.models.weights import load_weights
from nni_compress.experiment.spec import check_spec
from tests.support import assert_same

WORDS = ["<p>", "<s>", "</s>", "<u>", "a", "b", "c"]


def from_torchvision(folder, **section):
    spec = check_spec({"model": section, "data": "digits", "stages": []}, folder)["model"]
    model, _ = LIBRARIES["torchvision"](spec, {})
    if "checkpoint" in spec:
        load_weights(model, spec["checkpoint"])
    return model.eval()


@pytest.mark.parametrize("name", ["googlenet", "inception_v3"])
def test_a_checkpoint_takes_the_place_of_the_published_weights(name, tmp_path, monkeypatch):
    published = torchvision.models.get_model(name, init_weights=False).state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **k: published)
    first, images = from_torchvision(tmp_path, torchvision=name), torch.randn(1, 3, 80, 80)
    nc.save(first, tmp_path / "ours.safetensors")
    torch.save(published, tmp_path / "published.pt")  # it has auxiliary heads
    for file in ("ours.safetensors", "published.pt"):
        second = from_torchvision(tmp_path, torchvision=name, checkpoint=file)
        assert second.transform_input
        assert_same(second(images), first(images))
    own = from_torchvision(tmp_path, torchvision=name, checkpoint=file, pretrained=False)
    assert not own.transform_input


def test_a_vit_has_the_size_of_its_preprocessing_without_a_download(tmp_path):
    arguments = {"weights": "IMAGENET1K_SWAG_E2E_V1"}
    with torch.device("meta"):
        model = from_torchvision(tmp_path, torchvision="vit_b_16", pretrained=False, args=arguments)
    assert model.image_size == 384


def tokenizer(template="<s> $A", **settings):
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<u>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **settings)


SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "gpt2": SIZES,
    "bert": SIZES | {"intermediate_size": 16},
    "qwen2": SIZES | {"intermediate_size": 16, "num_key_value_heads": 2},
    "xlnet": {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16},
}


@pytest.mark.parametrize(
    ("pad_id", "tokens"),
    [
        (None, {"pad_token": "<p>"}),
        (None, {"eos_token": "</s>"}),
        (0, {"pad_token": "<p>", "padding_side": "left"}),
        (3, {"pad_token": "<p>"}),
        (0, {}),
    ],
)
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_text_gives_the_same_in_a_batch_as_alone(kind, pad_id, tokens, tmp_path):
    settings = {"vocab_size": 7, "pad_token_id": pad_id, "initializer_range": 0.5}
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind], **settings)
    original = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    original.save_pretrained(tmp_path)
    tokenizer(**tokens).save_pretrained(tmp_path)
    model, front = LIBRARIES["hf"]({"hf": str(tmp_path)}, {})
    rows = [Row("a b", "0", ""), Row("c a b c a b", "1", "")]
    batch = Texts(rows, torch.tensor([0, 1]), front.tokenizer, 32)(torch.arange(2))
    expected = original(torch.tensor([[1, 4, 5]])).logits[0]
    torch.testing.assert_close(model(**batch).logits[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("template", "windows"),
    [
        ("$A", [[4, 5, 6, 4], [5, 6, 4, 5]]),
        ("<s> $A", [[1, 4, 5, 6]] * 3),
        ("<s> $A </s>", [[1, 4, 5, 6]] * 3),
        ("</s> <s> $A", [[2, 1, 4, 5], [2, 1, 6, 4], [2, 1, 5, 6], [2, 1, 4, 5]]),
    ],
)
def test_every_window_begins_as_a_text_does(template, windows, tmp_path):
    (tmp_path / "t.txt").write_text("a b c " * 3)
    source = read_windows(tmp_path / "t.txt", tokenizer(template), 4)
    assert source(torch.arange(len(source)))["input_ids"].tolist() == windows
