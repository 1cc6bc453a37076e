"""The folder for programs that serve ONNX."""

import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import nni_compress as nc
from nni_compress.support.files import files_in
from tests import zoo
from tests.quantizers.support import error

SIZES = zoo.SMALL | {"num_hidden_layers": 1}


def test_a_reranker_gets_the_inputs_that_its_tokenizer_gives(tmp_path):
    model = zoo.from_transformers("BertForSequenceClassification", SIZES).eval()
    nc.export_pretrained(model, tmp_path)
    small = nc.quantize(model, ids := torch.randint(5, 50, (3, 11)), runtime="onnxruntime").model
    nc.export_pretrained(small, tmp_path, dummy_input=ids[:2, :6], onnx=True)
    assert set(files_in(tmp_path)) == {".nni_compress.json", "config.json", "onnx/model.onnx"}
    assert transformers.AutoConfig.from_pretrained(tmp_path).model_type == "bert"
    pairs = {"input_ids": ids, "attention_mask": (ids > 9).long(), "token_type_ids": ids % 2}
    session = onnxruntime.InferenceSession(tmp_path / "onnx" / "model.onnx")
    (logits,) = session.run(["logits"], {name: each.numpy() for name, each in pairs.items()})
    assert error(torch.tensor(logits), small(**pairs).logits) < 0.05
    nc.export_pretrained(model, tmp_path)
    assert "onnx/model.onnx" not in files_in(tmp_path)


def test_a_model_that_holds_one_saves_its_other_parts_as_floats(tmp_path):
    class Embedder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = zoo.from_transformers("DistilBertModel", {"dim": 24, "n_layers": 1})
            self.head = nn.Linear(24, 4)

        def forward(self, features):
            return self.head(self.encoder(features["input_ids"])[0].mean(1))

        def save_pretrained(self, folder):
            self.encoder.save_pretrained(folder, safe_serialization=True)
            torch.save(self.head.state_dict(), f"{folder}/head.pt")

    example = ({"input_ids": torch.randint(50, (2, 7)), "modality": "text"},)
    small = nc.quantize(Embedder().eval(), example).model
    nc.export_pretrained(small, tmp_path, dummy_input=example, onnx=True)
    assert torch.load(tmp_path / "head.pt")["weight"].equal(small.head.weight.dequantized())
    session = onnxruntime.InferenceSession(tmp_path / "onnx" / "model.onnx")
    assert [each.name for each in session.get_inputs()] == ["input_ids", "attention_mask"]
    assert [each.name for each in session.get_outputs()] == ["last_hidden_state"]


def test_an_encoder_with_a_decoder_is_sent_to_export_onnx(tmp_path):
    config = transformers.T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=20)
    with pytest.raises(nc.ConfigError, match="cache=True"):
        nc.export_pretrained(transformers.T5ForConditionalGeneration(config), tmp_path, onnx=True)
    assert not files_in(tmp_path)
