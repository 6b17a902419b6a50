"""`qairt generate`."""

import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from qairt._cli import options, output
from qairt._core.errors import ArgumentError

if TYPE_CHECKING:
    import qairt
    from qairt.api.language_model import Reply

_ENDINGS = {
    "length": "The reply was cut off after --max-new-tokens.",
    "context": "The reply was cut off at the end of the context. --context-length sets that.",
}


def command(
    source: Annotated[
        str,
        Argument(metavar="MODEL", help="A Hugging Face repository or folder, or a saved folder."),
    ],
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="Without one, chat; - reads standard input.")
    ] = None,
    chip: options.Chip = None,
    device: options.Device = None,
    precision: Annotated[
        str | None, Option(metavar="NAME", help="fp16 (the default), w8a16 or w4a16.")
    ] = None,
    context_length: Annotated[
        int | None, Option(metavar="N", help="Tokens of prompt and reply; by default 1024.")
    ] = None,
    calibration_text: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Typical text to quantize on; repeatable.")
    ] = None,
    save: Annotated[
        Path | None, Option(metavar="FOLDER", help="Save the model, and start no chat.")
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt, with no template.")] = False,
    max_new_tokens: Annotated[int, Option(metavar="N")] = 128,
    temperature: Annotated[float, Option(metavar="X", help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, Option(metavar="N")] = None,
    top_p: Annotated[float | None, Option(metavar="X")] = None,
    seed: Annotated[int | None, Option(metavar="N")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End before this text; repeatable.")
    ] = None,
    verify: options.Verify = "auto",
    as_json: options.Json = False,
) -> None:
    """Run a language model on the NPU: answer a prompt or, without one, chat.

    The reply goes to standard output, and where it ran to standard error.
    """
    from qairt._cli import loading
    from qairt.api import tools

    place = loading.open_device(device)
    texts = [tools.read_text(path) for path in calibration_text or ()]
    building = {"soc_details": chip, "precision": precision, "context_length": context_length}
    model = _open_model(source, building | {"calibration_texts": texts or None}, place)
    if save is not None:
        with output.show_spinner(f"Saving {model.name}"):
            print(f"Saved {output.escape(model.save(save))}", file=sys.stderr)
        if prompt is None:
            return
    is_raw = raw or not model.has_chat_template
    if is_raw and (system is not None or prompt is None):
        raise ArgumentError(
            f"{'--raw leaves out the' if raw else f'{model.name!r} has no'} chat template, which a "
            "chat and --system need. Give only a prompt to continue."
        )
    settings = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k}
    settings |= {"top_p": top_p, "seed": seed}
    others = {"stop": stop, "device": place, "verify": verify}
    messages = [] if system is None else [{"role": "system", "content": system}]
    for text in _read_prompts(prompt):
        messages.append({"role": "user", "content": text})
        reply = _answer(model, text if is_raw else messages, settings | others, as_json)
        messages.append({"role": "assistant", "content": reply.text})


def _open_model(
    source: str, building: dict[str, Any], device: "qairt.Device | None"
) -> "qairt.LanguageModel":
    import qairt

    given = {name: value for name, value in building.items() if value is not None}
    if not Path(source, "language_model.json").exists():
        if device is not None and "soc_details" not in given:
            given["soc_details"] = device.get_chipset()
        return qairt.LanguageModel.build(source, **given)
    if given:
        raise ArgumentError(
            f"{source!r} is built already, so {next(iter(given))} cannot change it. Leave that "
            "out, or name the model that it was built from."
        )
    return qairt.LanguageModel.load(source)


def _read_prompts(given: str | None) -> Iterator[str]:
    if given in (None, "-") and isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        # The model refuses bytes that are not UTF-8, and says where they are.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    if given is not None:
        yield sys.stdin.read() if given == "-" else given
        return
    is_typed = sys.stdin.isatty()
    if is_typed:
        print("Type a message. Ctrl-D ends the chat, or on Windows Ctrl-Z.", file=sys.stderr)
    while True:
        print("> " if is_typed else "", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def _answer(
    model: "qairt.LanguageModel", prompt: Any, settings: dict[str, Any], as_json: bool
) -> "Reply":
    if as_json:
        output.print_json((whole := model.generate(prompt, **settings)).to_dict())
        return whole
    stream = model.stream(prompt, **settings)
    try:
        for piece in stream:
            print("\t".join(map(output.escape, piece.split("\t"))), end="", flush=True)
    finally:
        print(flush=True)
    reply = stream.reply
    assert reply is not None
    if reply.finish_reason in _ENDINGS:
        print(_ENDINGS[reply.finish_reason], file=sys.stderr)
    print(reply.run, file=sys.stderr)
    return reply
