"""Replies: their tokens, their endings, the cache, and how they are judged."""

import io
import json
import shutil

import numpy as np
import pytest

import qairt
from qairt._core.metrics import measure_sqnr
from qairt._core.tensors import TensorSpec
from qairt._language import decoder
from qairt._targets.local import LOCAL
from qairt._targets.worker_session import WorkerSession
from tests.language.models import CONTEXT, STORY

PROMPT = STORY[:9]
HELLO = [{"role": "user", "content": "Hi"}]


def test_a_stream_has_the_text_of_the_reply_and_stops_before_a_string(llm):
    reply, stream = llm.generate(PROMPT, max_new_tokens=6), llm.stream(PROMPT, max_new_tokens=6)
    assert stream.reply is None
    assert list(stream) == list(reply.text)
    assert stream.reply.token_ids == reply.token_ids
    assert (reply.finish_reason, reply.run.inferences, str(reply)) == ("length", 6, reply.text)

    stopped = llm.generate(PROMPT, stop=["never", end := reply.text[2:4]])
    assert (stopped.text, stopped.finish_reason) == (reply.text.partition(end)[0], "stop")


def test_a_stop_token_ends_the_reply_and_has_no_text(llm, tiny, tmp_path):
    reply = llm.generate(PROMPT, max_new_tokens=3)
    folder = shutil.copytree(tiny.folder, tmp_path / "copy")
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [reply.token_ids[2]]})
    )
    stopped = qairt.LanguageModel.build(folder, context_length=CONTEXT).generate(PROMPT)
    count = reply.token_ids.index(reply.token_ids[2]) + 1
    assert (stopped.token_ids, stopped.finish_reason) == (reply.token_ids[:count], "stop")
    assert stopped.text == reply.text[: count - 1]


def test_a_seed_repeats_its_draws(llm):
    def draw(seed):
        return llm.generate(PROMPT, max_new_tokens=4, temperature=1, top_p=0.9, seed=seed).token_ids

    assert draw(1) == draw(1) != draw(2)


def test_a_conversation_follows_the_template_and_its_start_runs_once(llm, tiny, requests):
    first = llm.generate(HELLO, max_new_tokens=3)
    chat = [*HELLO, {"role": "assistant", "content": first.text}, {"role": "u", "content": "Y"}]
    tokens = tiny.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert llm.tokenize(chat) == tokens
    requests.clear()
    second = llm.generate(chat, max_new_tokens=3)
    assert (first.reused_tokens, second.reused_tokens) == (0, first.prompt_tokens + 2)
    runs = [run.graph for each in requests for run in each.runs]
    assert sum(graph.startswith("prompt") for graph in runs) == 2
    tiny.require_greedy(tokens, second.token_ids)


def test_the_cache_stays_in_the_worker_and_each_token_costs_one_request(llm, requests):
    stream, steps = llm.stream(STORY[:30], max_new_tokens=4), []
    for _ in stream:
        steps.append(list(requests))
        requests.clear()
    assert steps[1] == steps[2] == steps[3]
    (chain,) = steps[1]
    cache = {t.buffer for t in chain.runs[0].inputs if t.name.startswith("past")}
    assert cache == {target for _, target, *_ in chain.splices}
    assert (len(cache), len(chain.writes), len(chain.reads)) == (4, 4, 2)
    assert cache.isdisjoint((None, *chain.writes, *chain.reads))


def test_the_context_is_used_to_its_end_and_no_further(llm, tiny):
    llm.generate(STORY[:39], max_new_tokens=1)
    # The chunk for the rest has to start within what is cached.
    reply = llm.generate(prompt := STORY[:44])
    assert (reply.finish_reason, reply.reused_tokens) == ("context", 40)
    assert reply.prompt_tokens + len(reply.token_ids) == CONTEXT
    tiny.require_greedy(llm.tokenize(prompt), reply.token_ids)

    whole = llm.tokenize(STORY[: CONTEXT - 1])
    assert measure_sqnr(tiny.compute_logits(whole), llm.logits(np.array(whole))) > 40
    with pytest.raises(ValueError, match="has 48 tokens.*holds 48, with the reply"):
        llm.stream(STORY[: CONTEXT - 1])
    with pytest.raises(ValueError, match="has 49 tokens"):
        llm.logits([*whole, 0])


def test_streams_may_take_turns(llm):
    prompts = PROMPT, "Other"
    alone = [llm.generate(prompt, max_new_tokens=3).text for prompt in prompts]
    together = zip(*(llm.stream(prompt, max_new_tokens=3) for prompt in prompts), strict=True)
    assert list(map("".join, zip(*together, strict=True))) == alone


def test_a_lost_worker_costs_only_the_cache(llm):
    before = llm.generate(PROMPT, max_new_tokens=2)
    LOCAL.stop_workers()
    after = llm.generate(PROMPT, max_new_tokens=2)
    assert (after.token_ids, after.reused_tokens) == (before.token_ids, 0)


def test_without_buffers_the_cache_passes_through_the_host_and_it_says_so(llm, tiny, monkeypatch):
    monkeypatch.setattr(WorkerSession, "has_buffers", False)
    with pytest.warns(qairt.QairtWarning, match="cannot stay with the NPU"):
        reply = llm.generate(STORY[:20], max_new_tokens=3)
    tiny.require_greedy(llm.tokenize(STORY[:20]), reply.token_ids)
    assert "cache" in reply.run.unapplied


@pytest.fixture
def break_cache():
    """From this call on, new entries never reach the cache."""

    def apply(llm):
        own = llm._find_runner(None).decoder
        for key, run in dict(own._runs).items():
            own._runs[key] = lambda given, _, run=run: run(given, (0, 0, 0))

    return apply


def test_wrong_logits_raise_with_the_reply(llm, break_cache):
    break_cache(llm)
    with pytest.raises(
        qairt.AccuracyError, match="'llama' in fp16.*3 tokens have an SQNR"
    ) as caught:
        llm.generate(PROMPT, max_new_tokens=3)
    assert (len(caught.value.result.token_ids), caught.value.result.run.verified.status) == (
        3,
        "failed",
    )
    with pytest.raises(qairt.AccuracyError, match="1 token"):
        next(llm.stream(PROMPT))
    with pytest.raises(qairt.AccuracyError) as caught:
        llm.logits(range(20))
    assert caught.value.result.shape == (20, 258)
    assert llm.generate(PROMPT, max_new_tokens=1, verify="off").run.verified.status == "skipped"


def test_a_saved_model_is_tried_on_the_builds_prompt_before_its_first_reply(saved, break_cache):
    break_cache(llm := qairt.LanguageModel.load(saved))
    with pytest.raises(qairt.AccuracyError, match="the build's prompt"):
        llm.generate(PROMPT)
    with pytest.raises(ValueError, match="needs the float weights"):
        llm.generate(PROMPT, verify="always")


def test_an_overflow_is_caught_where_nothing_else_would_be_compared(llm, saved):
    def judge(model):
        return model.generate("a", max_new_tokens=1, verify="first").run.verified.status

    assert [judge(llm), judge(llm)] == ["passed", "skipped"]
    loaded = qairt.LanguageModel.load(saved)
    assert judge(loaded) == "skipped"
    for model in (llm, loaded):
        own = model._find_runner(None).decoder
        own._embeddings = own._embeddings.copy()
        own._embeddings[llm.tokenize("b")[-1], 1:] = 65000
        # The second time, the token that overflows is in the cache.
        for _ in range(2):
            with pytest.raises(qairt.AccuracyError, match="layers has reached the end of fp16"):
                model.generate("ba", max_new_tokens=1, verify="first")


def test_every_finite_half_is_widened_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = halves[np.isfinite(halves)]
    widened = decoder._decode(finite, TensorSpec("x", finite.shape, finite.dtype))
    assert widened.tobytes() == finite.astype(np.float32).tobytes()


def test_the_guard_knows_the_ends_of_an_encoding():
    rows = [1, 9], [0, 9], [9, 65535], [9, 9]
    found = [decoder._find_doubt("x", np.uint16(row)) for row in rows]
    assert [doubt and doubt.split()[-1] for doubt in found] == [None, "range", "range", "constant"]
    rows = [-6e4, 6e4], [-65000, 1], [-1, 65000], [-2, -65000], [65000, 2], [-2, -2], [-2, -3, -2]
    found = [decoder._find_doubt("x", np.float16(row)) for row in rows]
    assert [d and d.split()[-1] for d in found] == [None, *["fp16"] * 4, "constant", None]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("x" * 10**6, {}, "far more than the context"),
        ("caf\udce9", {}, "not Unicode text"),
        (None, {}, "The prompt is None"),
        ([], {}, "Expected a string, or a list"),
        ([{"role": "user"}], {}, "Message 0"),
        ("x", {"max_new_tokens": 0}, "max_new_tokens is 0"),
        ("x", {"temperature": float("nan")}, "temperature is nan"),
        ("x", {"top_k": 5}, "no effect at a temperature of 0"),
        ("x", {"temperature": 1, "top_p": 0}, "top_p is 0"),
        ("x", {"seed": -1}, "seed is -1"),
        ("x", {"stop": ""}, "stop has ''"),
        ("x", {"verify": "of"}, "Did you mean 'off'"),
        ("x", {"device": "phone"}, "Expected qairt.Device"),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace").decode(),
)
def test_bad_arguments_are_refused_before_a_stream_starts(prompt, options, message, llm):
    with pytest.raises(ValueError, match=message):
        llm.stream(prompt, **options)


@pytest.mark.parametrize("tokens", [[], [258], [-1], [1.5], [[1]], "text", [[1], 2]])
def test_logits_refuses_what_is_no_list_of_its_tokens(tokens, llm):
    with pytest.raises(ValueError, match="token"):
        llm.logits(tokens)


def test_the_command_answers_chats_and_saves(run, llm, tiny, saved, tmp_path, monkeypatch):
    few, built = ("--max-new-tokens", 2), (tiny.folder, "--context-length", CONTEXT)
    first = llm.generate(HELLO, max_new_tokens=2)
    assert run("generate", *built, "Hi", *few) == f"{first.text}\n"
    raw = json.loads(run("generate", saved, PROMPT, "--raw", "--json", *few))
    assert raw["token_ids"] == llm.generate(PROMPT, max_new_tokens=2).token_ids

    chat = [*HELLO, {"role": "assistant", "content": first.text}, {"role": "user", "content": "Y"}]
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nY\n"))
    second = llm.generate(chat, max_new_tokens=2)
    assert run("generate", saved, *few) == f"{first.text}\n{second.text}\n"

    run("generate", *built, "--save", tmp_path / "out")
    assert (tmp_path / "out" / "genie_config.json").exists()
    assert "precision cannot change it" in run(
        "generate", saved, "Hi", "--precision", "w8a16", status=1
    )
    assert "--context-length" in run("generate", saved, STORY, status=1)
