"""Pins what programs may rely on. A line may be added to the list; none may change or go.

After adding to the surface: python -m tests.release.test_public_surface
"""

import enum
import importlib
import inspect
from pathlib import Path

import pydantic
import typer

import qairt
from qairt._cli.main import COMMANDS, make_app

PINNED = Path(__file__).parent / "stored" / "public_surface.txt"
SOURCE = Path(qairt.__file__).parents[1]


def public_modules():
    for path in sorted([*(SOURCE / "qairt").rglob("*.py"), *(SOURCE / "qti").rglob("*.py")]):
        parts = [
            part for part in path.relative_to(SOURCE).with_suffix("").parts if part != "__init__"
        ]
        if not any(part.startswith("_") for part in parts):
            yield importlib.import_module(".".join(parts))


def signature_of(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def members_of(cls):
    if issubclass(cls, enum.Enum):
        yield from (f".{member.name} = {member.value!r}" for member in cls)
    elif issubclass(cls, pydantic.BaseModel):
        for name, field in cls.model_fields.items():
            default = field.get_default(call_default_factory=True)
            yield f".{name}" + ("" if field.is_required() else f" = {default!r}")
    ours = (base for base in reversed(cls.__mro__) if base.__module__.startswith("qairt"))
    members = {name for base in ours for name in vars(base)} - {"model_config", "model_post_init"}
    for name in sorted(members - set(getattr(cls, "__members__", ()))):
        if not name.startswith("_") or name in ("__init__", "__call__"):
            member = getattr(cls, name, None)
            yield f".{name}{signature_of(member) if inspect.isroutine(member) else ''}"


def flags_of(command, path):
    for parameter in command.params:
        yield from (f"{path} {flag}" for flag in parameter.opts if flag.startswith("-"))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield f"{path} {name}"
        yield from flags_of(subcommand, f"{path} {name}")


def surface():
    described = set()
    for module in sorted(public_modules(), key=lambda module: len(module.__name__)):
        for name in getattr(module, "__all__", ()):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + (signature_of(value) if inspect.isfunction(value) else "")
            if inspect.isclass(value) and value not in described:
                described.add(value)
                yield from (name + member for member in members_of(value))
    for name in COMMANDS:
        yield f"qairt {name}"
        yield from flags_of(typer.main.get_command(make_app(name)), f"qairt {name}")


def test_the_surface_is_the_pinned_one():
    assert sorted(set(surface())) == PINNED.read_text().splitlines()


def test_every_public_module_says_what_it_exports():
    unlisted = [
        module.__name__
        for module in public_modules()
        if not hasattr(module, "__all__")
        and len(Path(module.__file__).read_text().splitlines()) > 1
    ]
    assert unlisted == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(set(surface()))))
