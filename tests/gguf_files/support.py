"""Small random language models of each architecture, and tokenizers of each kind."""

import json
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

TEXTS = [
    "Ça va? The naïve café's piñata cost 12,345.678 € in 2024, didn't it? I'LL pay.",
    "Emoji 🦙🚀 and flags 🇳🇱, 日本語のテキスト, Привет, мир!",
    "def f(x):\n\tif x  ==  10:\n        return {'a': [1,2]}  # done\n\n\n/usr/bin/env\r\n",
    "runs   of      spaces," + " " * 31 + "camelCaseHTTPServer   123 \n 4\n\n5   ",
]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
_TAIL = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_HEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_CASES = [
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
]
_SLASH = _TAIL.replace(r"[\r\n]*", r"[\r\n/]*")
PATTERNS = {
    "qwen2": _HEAD + r"\p{N}" + _TAIL,
    "llama-bpe": _HEAD + r"\p{N}{1,3}" + _TAIL,
    "dbrx": _HEAD + r"\p{N}{1,3}" + _TAIL,
    "tekken": "|".join([*_CASES, r"\p{N}"]) + _SLASH,
    "gpt-4o": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|".join([*_CASES, r"\p{N}{1,3}"]) + _SLASH,
}
KINDS = ["gpt-2", "smollm", *PATTERNS, "llama", "gemma"]
VOCABULARY = 640


def _corpus():
    return [*TEXTS * 3, Path(json.decoder.__file__).read_text(encoding="utf-8")]


@cache
def tokenizer_of(kind="gpt-2"):
    if kind in ("llama", "gemma"):
        return _like_sentencepiece(kind)
    backend = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
    steps = [pre_tokenizers.Digits(individual_digits=True)] if kind == "smollm" else []
    if kind in PATTERNS:
        steps = [pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated")]
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in PATTERNS)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, in_bytes])
    backend.normalizer = normalizers.NFC() if kind == "qwen2" else normalizers.Sequence([])
    backend.decoder = decoders.ByteLevel()
    options = {"initial_alphabet": in_bytes.alphabet(), "special_tokens": _SPECIAL}
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY - 10, show_progress=False, **options)
    backend.train_from_iterator(_corpus(), trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def _like_sentencepiece(kind):
    """As in a converted one, every way to split a token in two others is a merge."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=360, limit_alphabet=80, show_progress=False)
    backend.train_from_iterator([text.replace("\n", " ") for text in _corpus()], trainer)
    pieces = sorted(backend.get_vocab(), key=backend.token_to_id)
    tokens = [*_SPECIAL[:3], *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    splits = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    merges = [pair for pair in splits if set(pair) <= set(pieces)]
    own = transformers.LlamaTokenizer if kind == "llama" else transformers.GemmaTokenizer
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return own(vocabulary, merges, bos_token="<s>", eos_token="</s>", add_bos_token=True)


_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3, "logits_scaling": 2}
_GRANITE |= {"residual_multiplier": 0.4, "tie_word_embeddings": True}
_ORIGINAL = {"rope_theta": 500.0, "original_max_position_embeddings": 32}
_FACTORS = {"short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.0, 2.0, 3.0, 4.0]}
_GEMMA = {"head_dim": 32, "sliding_window": 8, "query_pre_attn_scalar": 20, "num_hidden_layers": 4}
_GEMMA |= {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 9.0,
}
_GEMMA["rope_parameters"] = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0},
}
# The part of a name before any dash is the model's type.
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 32},
    "llama-3": {
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "llama3", "factor": 8.0, **_ORIGINAL}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "llama-linear": {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 9e2}},
    "mistral": {"sliding_window": 200},
    "mixtral": _EXPERTS,
    "smollm3": {"num_hidden_layers": 5},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS,
    "qwen2": {"tie_word_embeddings": True},
    "qwen2-yarn": {"rope_parameters": {"rope_type": "yarn", "factor": 8.0, **_ORIGINAL}},
    "qwen2_moe": _QWEN_EXPERTS
    | {"shared_expert_intermediate_size": 96, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": _QWEN_EXPERTS | {"norm_topk_prob": True},
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA,
    "phi3": {},
    "phi3-long": {
        "original_max_position_embeddings": 32,
        "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.5}
        | _ORIGINAL
        | _FACTORS,
    },
    "gpt2": {},
    "gpt_neox": {},
    "gpt_neox-serial": {"use_parallel_residual": False},
}


@torch.no_grad()
def language_model(name="llama-3", width=64, **changes):
    """Its norms and biases are random too, and its attention is far from even."""
    kind = name.partition("-")[0]
    settings = {"vocab_size": VOCABULARY, "hidden_size": width, "num_hidden_layers": 2}
    settings |= {"num_attention_heads": 4, "max_position_embeddings": 256}
    settings |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    if kind != "gpt2":
        settings["intermediate_size"] = 2 * width
    if not kind.startswith("gpt"):
        settings["num_key_value_heads"] = 2
    settings |= json.loads(json.dumps(MODELS[name])) | changes
    if kind == "gemma3":
        vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
        vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
        settings = {"text_config": settings | {"final_logit_softcapping": None}}
        settings |= {"vision_config": vision, "mm_tokens_per_image": 4}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for key, tensor in model.named_parameters():
        if tensor.ndim == 1:
            tensor += 0.2 * torch.randn_like(tensor)
        else:
            tensor.normal_(std=0.1 if "embed" in key or "wte" in key else width**-0.5)
    return model


def token_batches(count=4, length=32):
    generator = torch.Generator().manual_seed(1)
    return list(torch.randint(5, 600, (count, 4, length), generator=generator))


def with_an_outlier():
    """One input of its head is 300 times larger than the others, and matters no more."""
    model = language_model("llama", 256)
    model.model.norm.weight.data[3] *= 300
    model.lm_head.weight.data[:, 3] /= 300
    return model
