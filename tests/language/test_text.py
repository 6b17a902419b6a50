"""Whole characters, stop strings, templates and sampling, which need no NPU."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from qairt._language.sampling import Sampler
from qairt._language.text import TextStream, read_tokenizer


def make_byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def make_sentence_pieces():
    """As Mistral's: a mark for a space, none before the first word, and bytes for the unknown."""
    pieces = ["\ufeff", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    numbers = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(numbers, [("▁", "a")], byte_fallback=True))
    marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.normalizer = normalizers.Sequence(marks)
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return tokenizer


@pytest.fixture(scope="module", params=[make_byte_level, make_sentence_pieces])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param().save(str(folder / "tokenizer.json"))
    return read_tokenizer(folder, "own")


TEXTS = st.text("ab é\n語🙂", max_size=12)


@given(
    prompt=TEXTS, rest=TEXTS, stops=st.lists(TEXTS.filter(bool).map(lambda s: s[:3]), max_size=2)
)
def test_pieces_are_whole_and_end_before_the_first_stop(tokenizer, prompt, rest, stops):
    before, tokens = tokenizer.encode(f"{prompt}b", 99), tokenizer.encode(f"{prompt}b{rest}", 99)
    stream, pieces = TextStream(tokenizer, before, stops), []
    for token in tokens[len(before) :]:
        pieces.append(stream.add(token))
        if stream.is_stopped:
            break
    ends = sorted((rest.index(s) + len(s), rest.index(s)) for s in stops if s in rest)
    assert "".join(pieces) + stream.finish() == (rest[: ends[0][1]] if ends else rest)
    assert stream.is_stopped == bool(ends)


def test_a_byte_order_mark_in_the_vocabulary_stays_a_token(tmp_path):
    (tmp_path / "tokenizer.json").write_text(make_sentence_pieces().to_str(), encoding="utf-8-sig")
    assert read_tokenizer(tmp_path, "own").encode("\ufeff", 9) == [1, 0]


def test_a_character_that_is_cut_off_is_left_out(tokenizer):
    stream = TextStream(tokenizer, [], [])
    assert "".join(map(stream.add, tokenizer.encode("é🙂", 9)[:-1])) + stream.finish() == "é"


def test_templates_are_read_in_each_form_and_may_refuse(tmp_path):
    make_byte_level().save(str(tmp_path / "tokenizer.json"))
    messages = [{"role": "user", "content": "é{{ 1 }}"}]

    def render(template):
        settings = {"chat_template": template, "eos_token": {"content": "!"}}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        tokenizer = read_tokenizer(tmp_path, "own")
        return tokenizer.decode(tokenizer.encode(messages, 9))

    body = "{% generation %}\n{{ messages[0].content | tojson }}{%- endgeneration %}{{ eos_token }}"
    assert render(body) == render([{"name": "default", "template": body}]) == '"é{{ 1 }}"!'
    for template, message in [
        (None, "has no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}x{% endfor %}{% endfor %}", "far"),
    ]:
        with pytest.raises(ValueError, match=message):
            render(template)


SHARES = np.float32([0.05, 0.4, 0.1, 0.3, 0.15])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (0, None, None, [0, 1, 0, 0, 0]),
        (1e-40, None, None, [0, 1, 0, 0, 0]),
        (1, 99, 1.0, SHARES),
        (0.5, None, None, SHARES**2),
        (1, 2, None, [0, 4, 0, 3, 0]),
        (1, None, 0.75, [0, 4, 0, 3, 1.5]),
        (1, 3, 0.75, [0, 4, 0, 3, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(temperature, top_k, top_p, weights):
    sampler, expected = Sampler(temperature, top_k, top_p, seed=0), weights / np.sum(weights)
    logits, places = np.full(600, -1e4), [0, 255, 256, 300, 599]
    logits[places] = np.log(SHARES) + 50
    counts = np.bincount([sampler.choose(logits) for _ in range(1500)], minlength=600)[places]
    assert counts.sum() == 1500
    np.testing.assert_allclose(counts / 1500, expected, atol=0.035)
    assert not counts[expected == 0].any()
