"""Tiny models with random weights, written by transformers, and a tokenizer of characters."""

import json

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, processors

from tests.support.rigs import require_module

START, END = "<|start|>", "<|end|>"
CONTEXT = 48
STORY = "It was a dark night, and the wind blew from the sea. Nobody slept."
TEMPLATE = (
    "{% for each in messages %}{{ bos_token + each.role + '\n' + each.content + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}{{ bos_token + 'assistant\n' }}{% endif %}"
)
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 24}
FAMILIES = {
    "llama": {"rope_parameters": _LLAMA3, "attention_bias": True, "mlp_bias": True},
    "smollm2": {"model_type": "llama", "tie_word_embeddings": True},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 64},
    "qwen2": {"num_key_value_heads": 4},
    "qwen3": {"head_dim": 32},
}
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 258}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}


def make_tokenizer(adds_start=False):
    """Each token is one printable character, so that any reply is text."""
    alphabet = [*map(chr, (10, *range(32, 127), *range(0x100, 0x1A0)))]
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens([START, END])
    if adds_start:
        special = [(START, len(alphabet))]
        tokenizer.post_processor = processors.TemplateProcessing(f"{START} $A", None, special)
    return tokenizer


def write_random_model(folder, **sizes):
    """Write a Llama in bfloat16 without PyTorch, a file for each layer."""
    config, random = {"model_type": "llama"} | _SIZES | sizes, np.random.default_rng(0)
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {f"self_attn.{role}_proj": (keys if role in "kv" else width, width) for role in "qkvo"}
    layer |= {f"mlp.{role}_proj": (inner, width) for role in ("gate", "up")}
    layer |= {"mlp.down_proj": (width, inner)}
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
    shards = [dict.fromkeys(("model.embed_tokens", "lm_head"), (config["vocab_size"], width))]
    shards[0]["model.norm"] = (width,)
    for index in range(config["num_hidden_layers"]):
        shards.append({f"model.layers.{index}.{name}": shape for name, shape in layer.items()})

    def draw(shape):
        noise = random.standard_normal(shape, np.float32) * shape[-1] ** -0.5
        return (noise + (len(shape) == 1)).astype(bfloat16)

    folder.mkdir(parents=True, exist_ok=True)
    places = {}
    for index, shard in enumerate(shards):
        weights = {f"{name}.weight": draw(shape) for name, shape in shard.items()}
        save_file(weights, folder / f"{index}.safetensors")
        places |= dict.fromkeys(weights, f"{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    make_tokenizer().save(str(folder / "tokenizer.json"))


class Tiny:
    """A model in a folder, with transformers' account of it."""

    def __init__(self, folder, family, change=None, **settings):
        torch, transformers = require_module("torch"), require_module("transformers")
        fields = {"model_type": family, "bos_token_id": 256, "eos_token_id": 257} | _SIZES
        config = transformers.AutoConfig.for_model(**fields | FAMILIES[family] | settings)
        torch.manual_seed(0)
        self.folder = folder
        self.model = transformers.AutoModelForCausalLM.from_config(config).eval()
        self.model.requires_grad_(False)
        # As they start, gains are 1, biases 0 and attention uniform, which would hide most faults.
        for name, weight in self.model.named_parameters():
            spread = weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.2
            weight.normal_(1 if "norm" in name else 0, spread)
        if change:
            change(self.model)
        self.model.to(torch.bfloat16 if family == "qwen3" else torch.float32)
        self.model.save_pretrained(folder, max_shard_size="200KB")
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.model.requires_grad_(False)
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=make_tokenizer(adds_start=family == "llama"),
            bos_token=START,
            eos_token=END,
            chat_template=TEMPLATE,
        )
        self.tokenizer.save_pretrained(folder)

    def compute_logits(self, tokens):
        return self.model(require_module("torch").tensor([tokens])).logits[0].numpy()

    def require_greedy(self, prompt, tokens, tie=0.03):
        """Each token is the float model's choice after those before it, or all but tied with it."""
        logits = self.compute_logits([*prompt, *tokens])[len(prompt) - 1 : -1]
        behind = logits.max(1) - logits[np.arange(len(tokens)), tokens]
        assert behind.max() <= tie, behind
