"""Each architecture and precision against transformers, and what cannot be built."""

import json
import shutil
import sys

import numpy as np
import pytest

import qairt
from qairt._compiler.lower import blocks
from qairt._core.metrics import measure_sqnr
from qairt._language import building, graphs, reference
from qairt._language.architecture import read_architecture
from qairt._language.checkpoint import open_checkpoint
from qairt._language.reference import compute_logits, run_layers
from qairt._protocol import messages
from tests.language.genie import ask_genie
from tests.language.models import CONTEXT, FAMILIES, STORY, Tiny

build = qairt.LanguageModel.build
LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_8B |= {"vocab_size": 128256}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_logits_and_tokens_of_transformers(family, find_tiny):
    tiny = find_tiny(family)
    with build(tiny.folder, context_length=CONTEXT) as llm:
        tokens = llm.tokenize(STORY[:30])
        assert tokens == tiny.tokenizer.encode(STORY[:30])
        logits, expected = llm.logits(tokens), tiny.compute_logits(tokens)
        reply = llm.generate(STORY[:14], max_new_tokens=5)
    assert (logits.dtype, logits.shape) == (np.float32, expected.shape)
    assert measure_sqnr(expected, logits) > 40
    tiny.require_greedy(llm.tokenize(STORY[:14]), reply.token_ids)
    assert (reply.run.backend, reply.run.verified.status) == ("HTP", "passed")

    checkpoint = open_checkpoint(tiny.folder, CONTEXT)
    floats = compute_logits(checkpoint, run_layers(checkpoint, np.array([tokens])))[0]
    assert measure_sqnr(expected, floats) > 100


def add_outliers(model):
    """As in real models, a channel is huge between layers, in an MLP, and in each key."""
    model.model.layers[0].mlp.down_proj.weight[5] *= 30
    model.model.layers[1].mlp.up_proj.weight[7] *= 100
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias[::8] += 20
        layer.self_attn.q_proj.weight[::8] /= 20
        layer.self_attn.q_proj.bias[::8] /= 20


@pytest.mark.parametrize(
    ("family", "precision", "chip", "texts", "least_db"),
    [("qwen3", "w8a16", "QCS6490", None, 25), ("llama", "w4a16", "SM8650", [STORY * 30], 13)],
)
def test_a_quantized_model_is_near_floats_here_and_in_genie(
    family, precision, chip, texts, least_db, find_tiny, tmp_path, monkeypatch
):
    packed, factorize = set(), blocks._factorize

    def note_packing(rows):
        if found := factorize(rows):
            packed.add(rows.shape)
        return found

    monkeypatch.setattr(blocks, "_factorize", note_packing)
    monkeypatch.setattr(reference, "_ROWS_AT_ONCE", 160)
    hub = tmp_path / "hub"
    tiny = Tiny(hub, family, add_outliers, intermediate_size=112) if texts else find_tiny(family)
    options = {"precision": precision, "soc_details": chip, "calibration_texts": texts}
    with build(tiny.folder, context_length=CONTEXT, **options) as llm:
        tokens = llm.tokenize(STORY[:30])
        assert measure_sqnr(tiny.compute_logits(tokens), llm.logits(tokens)) > least_db
        reply = llm.generate(STORY[:14], max_new_tokens=4)
        assert (reply.run.chipset, reply.run.verified.status) == (chip, "passed")
        folder = llm.save(tmp_path / "saved")
    assert ask_genie(folder, STORY[:14], 4) == reply.text
    # The 80 usual inputs of `down` do not divide into blocks, and its 32 huge ones do.
    assert packed == ({(64, 64), (112, 64), (64, 32)} if precision == "w4a16" else set())


def test_a_model_in_several_binaries_whose_sums_pass_fp16_is_right(tmp_path, monkeypatch, requests):
    def enlarge(model):
        model.model.layers[0].mlp.down_proj.weight[5] *= 1000
        model.model.layers[0].mlp.up_proj.weight *= 300

    tiny = Tiny(tmp_path, "mistral", enlarge)
    inputs = tiny.tokenizer(STORY, return_tensors="pt")
    assert tiny.model(**inputs, output_hidden_states=True).hidden_states[1].abs().max() > 1e5
    monkeypatch.setattr(building, "_FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(reference, "_ROWS_AT_ONCE", 160)
    with build(tiny.folder, context_length=CONTEXT) as llm:
        assert len(llm._bundle.find_binaries(False)) == 3
        # Verifying holds one binary at a time.
        loads = [index for index, each in enumerate(requests) if type(each) is messages.Load]
        assert len(loads) >= 3
        assert all(requests[i].program in requests[i + 2].numbers for i in loads)
        reply = llm.generate(STORY[:20], max_new_tokens=4)
    tiny.require_greedy(llm.tokenize(STORY[:20]), reply.token_ids)


def test_a_large_model_is_divided_into_small_binaries():
    ends = building.divide_layers(read_architecture(LLAMA_8B, "large", 1024))
    assert ends[-1] == 32
    assert set(np.diff((0, *ends))) <= {1, 2}


def test_a_build_with_wrong_graphs_is_refused(find_tiny, monkeypatch):
    monkeypatch.setattr(
        graphs._Writer,
        "_rotate",
        lambda self, _, role, x: x * self._cos.slice(3, 0, 1) + self._sin.slice(3, 0, 1),
    )
    with pytest.raises(qairt.AccuracyError, match="the build's prompt have an SQNR of"):
        build(find_tiny("mistral").folder, context_length=16)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.folder, tmp_path / "copy")


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*qwen3"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type to 'yarn'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type to 'dynamic'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor to 0.5"),
        ({"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config.*awq"),
        (MISTRAL | {"sliding_window": 32}, "sliding_window of 32.*context_length to 32"),
        (QWEN2 | {"sliding_window": 32, "use_sliding_window": True}, "sliding_window of 32"),
        ({"max_position_embeddings": 32}, "has 32 positions"),
        ({"hidden_size": "64"}, "hidden_size as '64'"),
        ({"num_key_value_heads": 3}, "a divisor of 4"),
        ({"intermediate_size": 95}, r"gate_proj.weight.*\[96, 64\].*\[95, 64\]"),
        ({"num_hidden_layers": 10**6}, "lacks the weight 'model.layers.2"),
        ({"num_hidden_layers": 1}, "has no place for: 'model.layers.1"),
        ({"mlp_bias": False}, "has no place for.*bias"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(fields, message, folder):
    edit(folder / "config.json", **fields)
    with pytest.raises(qairt.QairtError, match=message):
        build(folder, context_length=CONTEXT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "w8a8"}, "Did you mean 'w8a16'"),
        ({"context_length": 3}, "from 16 on"),
        ({"context_length": 10**9}, "the limit is 32,768"),
        ({"calibration_texts": ["text"]}, "no effect in fp16"),
        ({"calibration_texts": ["text"], "precision": "w8a16"}, "have 4 tokens, too few"),
        ({"calibration_texts": [3], "precision": "w8a16"}, "calibration_texts has 3"),
        ({"soc_details": "QCS6490"}, "no floating point. Set precision"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message, tiny):
    with pytest.raises(qairt.QairtError, match=message):
        build(tiny.folder, **{"context_length": CONTEXT} | options)


def test_missing_and_damaged_files_are_named(folder):
    def require(message):
        with pytest.raises(qairt.QairtError, match=message):
            build(folder, context_length=CONTEXT)

    shard = next(folder.glob("model-*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    require(f"Damaged file: cannot read {shard.name}")
    (folder / "tokenizer.json").write_text("{}")
    require("tokenizer.json is not a tokenizer")
    edit(index := folder / "model.safetensors.index.json", weight_map={"w": "../w.safetensors"})
    require("in the same folder")
    index.rename(folder / "pytorch_model.bin")
    require("a pickle can run code")
    (folder / "config.json").unlink()
    require("There is no config.json")


def test_weights_that_are_not_numbers_are_refused(tmp_path):
    tiny = Tiny(tmp_path, "mistral", lambda model: model.model.norm.weight[:1].fill_(np.inf))
    with pytest.raises(ValueError, match="NaN or infinity even in float32"):
        build(tiny.folder, context_length=CONTEXT, precision="w8a16")


def test_no_code_of_the_repository_runs(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit(folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    (folder / "chat_template.jinja").write_text("{{ cycler.__init__.__globals__.os.getcwd() }}")
    llm = build(folder, context_length=CONTEXT)
    with pytest.raises(qairt.QairtError, match="chat template.*unsafe"):
        llm.generate([{"role": "user", "content": "Hi"}])
    assert not (folder / "ran").exists()


def test_a_missing_extra_is_named(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(qairt.QairtError, match=r"'tokenizers'.*pip install 'open-qairt\[llm\]'"):
        build(tiny.folder, context_length=CONTEXT)


def test_the_estimate_is_labelled_and_a_chunk_is_faster_than_steps(llm):
    rates = llm.estimate()
    assert rates.prompt > 2 * rates.decode > 0
    assert (rates.chipset, rates.simulated_as) == ("SM8650", "SA8775")
    assert "not measured" in str(rates)
