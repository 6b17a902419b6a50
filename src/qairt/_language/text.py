"""From text and conversations to tokens, and from tokens back to whole characters."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from qairt._core.errors import ArgumentError
from qairt._formats.text import read_text
from qairt._language.checkpoint import read_object
from qairt._language.extras import explain_missing_extra

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]
TOKENIZER = "tokenizer.json"

# A text that has more than this for each token of the context is refused unread.
_MOST_CHARACTERS = 256
_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_INCOMPLETE = "\ufffd"
_TRAINING_MARKS = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
_EXAMPLE = "Expected a string, or a list such as [{'role': 'user', 'content': 'Hello'}]."


@dataclass(frozen=True)
class Conventions:
    """What a model's files say of its texts, beyond the tokenizer."""

    chat_template: str | None
    named_tokens: dict[str, str]
    stop_tokens: tuple[int, ...]


class Tokenizer:
    """A model's `tokenizer.json`, with its chat template."""

    def __init__(self, path: Path, name: str, conventions: Conventions) -> None:
        with explain_missing_extra():
            import tokenizers
        if not path.is_file():
            raise ArgumentError(
                f"{name!r} has no {TOKENIZER}. Write one with transformers: "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
            )
        self.name, self.conventions = name, conventions
        try:
            # Not by `read_text`: a byte order mark within it is one of its tokens.
            self.definition = path.read_text(encoding="utf-8-sig")
            self._tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        except Exception as error:  # noqa: BLE001 (it raises nothing narrower)
            raise ArgumentError(
                f"Damaged file: {path} is not a tokenizer ({error}). Download the model again."
            ) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def find_token(self, role: str) -> int | None:
        """Find the number of a named token, such as `bos_token`."""
        text = self.conventions.named_tokens.get(role)
        return None if text is None else self._tokenizer.token_to_id(text)

    def encode(self, prompt: Prompt, context_length: int) -> list[int]:
        """Give the tokens of a text as it is, or of a conversation up to the next reply."""
        most = _MOST_CHARACTERS * context_length
        text = prompt if isinstance(prompt, str) else self._render(prompt, most)
        if len(text) > most:
            raise ArgumentError(
                f"The prompt has over {most:,} characters, far more than the context of "
                f"{context_length:,} tokens holds. Shorten it."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(
                f"The prompt is not Unicode text: it has {text[error.start]!r} at character "
                f"{error.start}, as bytes in another encoding do. Give it as UTF-8."
            ) from None
        # A template writes the special tokens itself.
        return list(self._tokenizer.encode(text, add_special_tokens=text is prompt).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def _render(self, messages: Sequence[Mapping[str, Any]], most: int) -> str:
        _require_messages(messages)
        if (source := self.conventions.chat_template) is None:
            raise ArgumentError(
                f"{self.name!r} has no chat template, so it takes no messages. Give it a string to "
                "continue, or use the model's variant for instructions."
            )
        with explain_missing_extra():
            from jinja2.sandbox import ImmutableSandboxedEnvironment

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        fields = {"messages": messages, "add_generation_prompt": True, "tools": None}
        text = ""
        try:
            template = sandbox.from_string(_TRAINING_MARKS.sub(r"\1\2with\3", source))
            for piece in template.generate(**fields, **self.conventions.named_tokens):
                if len(text := text + piece) > most:
                    break
        except Exception as error:  # noqa: BLE001 (a template raises what its expressions do)
            raise ArgumentError(
                f"The chat template of {self.name!r} fails on these messages: {error}\n"
                "Change the messages, or write the prompt yourself and give it as a string."
            ) from None
        return text


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _require_messages(messages: object) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise ArgumentError(f"The prompt is {messages!r:.80}. {_EXAMPLE}")
    for index, message in enumerate(messages):
        fields = message if isinstance(message, Mapping) else {}
        if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
            raise ArgumentError(f"Message {index} of the prompt is {message!r:.80}. {_EXAMPLE}")


def read_tokenizer(folder: Path, name: str) -> Tokenizer:
    """Read the tokenizer of a Hugging Face folder, and the conventions from the files beside it."""
    settings = read_object(folder / "tokenizer_config.json")
    older = read_object(folder / "special_tokens_map.json")
    given = {role: settings.get(role) or older.get(role) for role in _NAMED_TOKENS}
    texts = {
        r: each.get("content") if isinstance(each, dict) else each for r, each in given.items()
    }
    named = {role: text for role, text in texts.items() if isinstance(text, str)}

    template = settings.get("chat_template")
    if (file := folder / "chat_template.jinja").is_file():
        template = read_text(file)
    elif isinstance(template, list):
        choices = (each for each in template if isinstance(each, dict))
        template = next((c.get("template") for c in choices if c.get("name") == "default"), None)

    tokenizer = Tokenizer(folder / TOKENIZER, name, Conventions(None, named, ()))
    stops = [tokenizer.find_token("eos_token")]
    for config in ("generation_config.json", "config.json"):
        found = read_object(folder / config).get("eos_token_id")
        stops += found if isinstance(found, list) else [found]
    numbers = tuple(dict.fromkeys(stop for stop in stops if isinstance(stop, int)))
    tokenizer.conventions = Conventions(template and str(template), named, numbers)
    return tokenizer


class TextStream:
    """The text of a reply as its tokens come, in whole characters and up to a stop string."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._held = ""
        """What may be the start of a stop string."""
        self.is_stopped = False
        self._restart(list(before))

    def _restart(self, before: list[int]) -> None:
        # A token's text depends on the one before it, as its leading space does.
        self._tokens, self._old_tokens = before, len(before)
        self._old_characters = len(self._tokenizer.decode(before))

    def add(self, token: int) -> str:
        """Take a token, and give the text that is now certain."""
        self._tokens.append(token)
        text = self._tokenizer.decode(self._tokens)
        new = text.rstrip(_INCOMPLETE)[self._old_characters :]
        self._old_characters += len(new)
        if new and not text.endswith(_INCOMPLETE):
            self._restart(self._tokens[self._old_tokens :])
        return self._release(self._held + new)

    def finish(self) -> str:
        return self._held

    def _release(self, text: str) -> str:
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self.is_stopped, self._held = True, ""
            return text[: min(places)]
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        certain = next(starts, len(text))
        self._held = text[certain:]
        return text[:certain]
