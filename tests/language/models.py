"""Tiny models with random weights, written by transformers, and a tokenizer of bytes."""

import numpy as np

from tests.support.rigs import require_module

START, END = "<|start|>", "<|end|>"
TEMPLATE = (
    "{% for message in messages %}{{ bos_token + message.role + '\n' + message.content + eos_token }}"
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


def write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([START, END])
    wrapped = require_module("transformers").PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=START, eos_token=END, chat_template=TEMPLATE
    )
    wrapped.save_pretrained(folder)
    return wrapped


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
        self.model.save_pretrained(folder, max_shard_size="200KB")
        self.tokenizer = write_tokenizer(folder)

    def compute_logits(self, tokens):
        return self.model(require_module("torch").tensor([tokens])).logits[0].numpy()

    def require_greedy(self, prompt, tokens, tie=0.03):
        """Each token is the float model's choice after those before it, or all but tied with it."""
        logits = self.compute_logits([*prompt, *tokens])[len(prompt) - 1 : -1]
        behind = logits.max(1) - logits[np.arange(len(tokens)), tokens]
        assert behind.max() <= tie, behind
