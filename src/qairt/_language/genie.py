"""The configuration with which Qualcomm's Genie runs a saved model."""

from collections.abc import Sequence
from typing import Any

from qairt._compiler.artifact import Artifact
from qairt._language.bundle import EMBEDDINGS_FILE, Bundle
from qairt._language.layout import EMBEDDINGS
from qairt._language.text import TOKENIZER

_BACKEND_FILE = "htp_backend_ext_config.json"
_SCALING = ("factor", "low-freq-factor", "high-freq-factor", "original-max-position-embeddings")


def make_genie_files(bundle: Bundle, first: Artifact, binaries: Sequence[str]) -> dict[str, Any]:
    """Give the JSON files by name. Genie takes their paths from its working directory."""
    description = bundle.description
    arch, start = description.architecture, bundle.tokenizer.find_token("bos_token")
    stops = list(description.conventions.stop_tokens)
    context: dict[str, Any] = {
        "size": description.layout.context_length,
        "n-vocab": arch.vocabulary,
    }
    # Genie puts this token before each prompt, which only some tokenizers do.
    adds_start = bundle.tokenizer.encode("", 1)[:1] == [start]
    context |= {"bos-token": start if adds_start else -1, "eos-token": stops or -1}

    table = next(t for t in first.manifest.graphs[0].native.inputs if t.name == EMBEDDINGS)
    lookup: dict[str, Any] = {"type": "lut", "lut-path": EMBEDDINGS_FILE, "size": arch.width}
    lookup["datatype"] = "ufixed16" if table.quantization else "float32"
    if encoding := table.quantization:
        lookup["quant-param"] = {"scale": encoding.scale, "offset": encoding.offset}

    rope: dict[str, Any] = {"type": "rope", "rope-dim": arch.head_size // 2}
    rope["rope-theta"] = arch.rope_theta
    if arch.rope_scaling:
        numbers = (*arch.rope_scaling[:3], int(arch.rope_scaling[3]))
        rope["rope-scaling"] = {"rope-type": "llama3", **dict(zip(_SCALING, numbers, strict=True))}

    htp: dict[str, Any] = {
        "use-mmap": True,
        "spill-fill-bufsize": 0,
        "mmap-budget": 0,
        "poll": True,
    }
    htp |= {"cpu-mask": "0xe0", "kv-dim": arch.head_size, "allow-async-init": False}
    backend = {"type": "QnnHtp", "QnnHtp": _version(htp), "extensions": _BACKEND_FILE}
    model = {"type": "binary", "binary": _version({"ctx-bins": list(binaries)})}
    engine = {"n-threads": 0, "backend": _version(backend)}
    engine["model"] = _version(model | {"positional-encoding": rope})
    sections: dict[str, dict[str, Any]] = {
        "context": context,
        "sampler": {"seed": 0, "temp": 0.0, "top-k": 1, "top-p": 1.0, "greedy": True},
        "tokenizer": {"path": TOKENIZER},
        "embedding": lookup,
        "engine": engine,
    }
    dialog = {"type": "basic"} | {name: _version(fields) for name, fields in sections.items()}
    chip = first.chip or bundle.chip
    device = {"soc_model": chip.soc_model, "dsp_arch": f"v{chip.arch}"}
    return {"genie_config.json": {"dialog": _version(dialog)}, _BACKEND_FILE: {"devices": [device]}}


def _version(fields: dict[str, Any]) -> dict[str, Any]:
    return {"version": 1, **fields}
