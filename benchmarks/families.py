"""Which families of transformers reload with the stock loader after `uniform=True`.

python benchmarks/families.py [FAMILY ...]

Each has a small config and random weights, and is compressed to 80% of its parameters. The folders
are loaded in a process that can't import this package.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from stock import without_package

import nni_compress as nc

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import zoo

PLAIN = zoo.SMALL | zoo.TOKENS | {"intermediate_size": 256}
GROUPED = PLAIN | {"num_key_value_heads": 2, "head_dim": 16}
IMAGES = PLAIN | {"image_size": 32, "patch_size": 8}
SEQ2SEQ = zoo.SEQ2SEQ | {"encoder_ffn_dim": 512, "decoder_ffn_dim": 512}
FAMILIES = {name: zoo.TRANSFORMERS[name] for name in ("gpt2", "t5", "whisper")} | {
    "bert": ("BertForMaskedLM", PLAIN),
    "roberta": ("RobertaForMaskedLM", PLAIN),
    "distilbert": ("DistilBertModel", zoo.TRANSFORMERS["distilbert"][1] | {"hidden_dim": 256}),
    "albert": ("AlbertModel", PLAIN | {"embedding_size": 16}),
    "electra": ("ElectraModel", PLAIN | {"embedding_size": 32}),
    "deberta_v2": ("DebertaV2Model", PLAIN),
    "mpnet": ("MPNetModel", PLAIN),
    "modernbert": ("ModernBertModel", PLAIN | {"cls_token_id": 1, "sep_token_id": 2}),
    "llama": ("LlamaForCausalLM", GROUPED),
    "mistral": ("MistralForCausalLM", GROUPED),
    "mixtral": ("MixtralForCausalLM", GROUPED | {"num_local_experts": 4}),
    "qwen2": ("Qwen2ForCausalLM", PLAIN | {"num_key_value_heads": 2}),
    "qwen3": ("Qwen3ForCausalLM", GROUPED),
    "gemma2": ("Gemma2ForCausalLM", GROUPED),
    "phi3": ("Phi3ForCausalLM", PLAIN | {"num_key_value_heads": 2}),
    "gpt_neox": ("GPTNeoXForCausalLM", PLAIN),
    "opt": ("OPTForCausalLM", PLAIN | {"ffn_dim": 256, "max_position_embeddings": 64}),
    "bloom": ("BloomForCausalLM", {"vocab_size": 100, "hidden_size": 64, "n_head": 4}),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ | {"max_position_embeddings": 64}),
    "vit": ("ViTForImageClassification", IMAGES),
    "dinov2": ("Dinov2Model", IMAGES),
    "convnext": ("ConvNextModel", {"hidden_sizes": [16, 32], "depths": [1, 1], "num_stages": 2}),
    "wav2vec2": ("Wav2Vec2ForCTC", PLAIN | {"conv_dim": [16] * 7, "mask_time_prob": 0.0}),
}


def errors_of_stock_models(folder, kinds):
    errors = {}
    for name, kind in kinds.items():
        model = getattr(transformers, kind).from_pretrained(Path(folder, name))
        inputs, expected = torch.load(Path(folder, f"{name}.pt"))
        errors[name] = float((model(**inputs)[0].detach() - expected).abs().max() / expected.std())
    return errors


def main(*chosen):
    results, kinds = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen or FAMILIES:
            torch.manual_seed(0)
            model = zoo.from_transformers(*FAMILIES[name]).eval()
            batches = [zoo.inputs_for(model, batch=8, length=20) for _ in range(4)]
            try:
                result = nc.auto_compress(model, batches[0], batches, params=0.8, uniform=True)
                padding = nc.export_pretrained(result.model, Path(folder, name)).padding
            except nc.ConfigError as error:
                print(f"| {name} | refused: {error} |", flush=True)
                continue
            others = zoo.inputs_for(model, batch=3, length=11)
            torch.save([others, result.model(**others)[0].detach()], Path(folder, f"{name}.pt"))
            results[name] = f"{result.report.reached['params']:.3f} | {padding}"
            kinds[name] = type(model).__name__
        errors = without_package(errors_of_stock_models, folder, kinds)
    print("| family | parameters | padding | error after reloading |")
    for name, error in errors.items():
        print(f"| {name} | {results[name]} | {error:.0e} |")
    exact = sum(error < 1e-5 for error in errors.values())
    print(f"{exact} reload exactly (target 16), and {len(errors) - exact} are wrong (target 0)")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    main(*sys.argv[1:])
