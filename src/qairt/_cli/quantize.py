"""`qairt quantize`."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from qairt._cli import options, output


def command(
    model: Annotated[Path, Argument(metavar="MODEL", help="A float .onnx, .tflite or .pt2 file.")],
    inputs: options.Dataset = None,
    path: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="An .onnx or .dlc file. By default <model>_quantized.onnx, here.",
        ),
    ] = None,
    precision: Annotated[
        str, Option(metavar="wNaN", help="w8a8, w8a16, w16a16, w4a8 or w4a16.")
    ] = "w8a8",
    target_sqnr: Annotated[
        float | None, Option(metavar="DB", help="Widen layers until every output reaches this.")
    ] = None,
    algorithms: Annotated[
        str, Option(metavar="NAMES", help="auto, none, or a list such as smooth,gptq.")
    ] = "auto",
    method: Annotated[
        str | None, Option(metavar="NAME", help="min-max, the default; percentile, entropy or mse.")
    ] = None,
    percentile: Annotated[float, Option(metavar="P", help="For --method percentile.")] = 99.99,
    per_channel: Annotated[
        bool, Option("--per-channel/--per-tensor", help="How many scales a weight has.")
    ] = True,
    block_size: Annotated[
        int | None, Option(metavar="N", help="At w4a16, weights for each scale: 16, 32, 64 or 128.")
    ] = None,
    bias_bits: Annotated[int, Option(metavar="N", help="32 or 8.")] = 32,
    num_samples: Annotated[int | None, Option(metavar="N", help="Use only the first N.")] = None,
    encodings: Annotated[
        Path | None, Option(metavar="FILE", help="Encodings exported by AIMET.")
    ] = None,
    state: options.State = None,
    *,
    conversion: options.Conversion,
    cluster: options.Cluster = None,
    as_json: options.Json = False,
) -> None:
    """Quantize a model with calibration data, AIMET encodings or both."""
    import qairt
    from qairt._cli import loading
    from qairt._core.errors import ArgumentError
    from qairt._core.paths import choose_destination

    bits = re.fullmatch(r"w(4|8|16)a(8|16)", precision.lower())
    if bits is None or bits[0] == "w16a8":
        raise ArgumentError(
            f"--precision is {precision!r}. Expected w8a8, w8a16, w16a16, w4a8 or w4a16."
        )
    if not inputs and encodings is None:
        raise ArgumentError("Quantizing needs typical inputs (--input) or --encodings. Give one.")
    advice = "For a .bin, pass the result to `qairt compile`."
    name = f"{model.stem}_quantized"
    file = choose_destination(path or Path(), name, (".onnx", ".dlc"), advice)
    if file.resolve() == model.resolve():
        raise ArgumentError(f"--output '{file}' would overwrite the model. Name another file.")

    keywords = loading.make_conversion_fields(conversion)
    with loading.open_cluster(cluster) as client, output.show_spinner(f"Quantizing {model.name}"):
        graph = loading.pick_graph(qairt.convert(model, **keywords), None)
        fields: dict[str, Any] = {
            "dataset": loading.make_dataset(inputs, graph) if inputs else None,
            "num_of_samples": num_samples,
            "weights_precision": int(bits[1]),
            "act_precision": int(bits[2]),
            "bias_precision": bias_bits,
            "algorithms": {"auto": "auto", "none": []}.get(
                algorithms.lower(), algorithms.split(",")
            ),
            "percentile_calibration_value": percentile,
            "per_channel_quantization": per_channel,
            "block_size": block_size,
            "target_sqnr_db": target_sqnr,
            "state": loading.parse_pairs("--state", state),
            "executor": client,
        }
        fields |= {"act_calibration_method": method} if method else {}
        config = qairt.CalibrationConfig(**fields)
        result = qairt.convert(model, calibration_config=config, encodings=encodings, **keywords)
        saved = result.save(file)

    report = result.quantization_report or {}
    if as_json:
        output.print_json({"file": str(saved), **report})
        return
    output.print_facts(
        {"saved": f"{saved} ({saved.stat().st_size / 1e6:.2f} MB)"} | _summarize(report)
    )
    if widened := report["widened"]:
        print()
        rows = ((layer, *entry.values()) for layer, entry in widened.items())
        output.print_table(["Widened layer", "Operator", "Precision", "Reason"], rows)


def _describe_algorithm(record: Mapping[str, Any]) -> str:
    gain = "" if record["gain_db"] is None else f" ({record['gain_db']:+.1f} dB)"
    return f"{record['name']} {'kept' if record['kept'] else 'not kept'}{gain}"


def _summarize(report: Mapping[str, Any]) -> dict[str, object]:
    from qairt._core.errors import cite

    origins = Counter(entry["origin"] for entry in report["tensors"].values())
    facts = {
        "precision": f"{report['precision']}, {report['layers']} layers",
        "calibration": report["method"] and f"{report['method']}, {report['samples']} sample(s)",
        "algorithms": ", ".join(map(_describe_algorithm, report["algorithms"])) or None,
        "encodings": ", ".join(f"{origin} {count}" for origin, count in origins.most_common()),
        "decomposed": cite(report["decomposed"]) if report["decomposed"] else None,
        "left in float": ", ".join(report["float_nodes"]) or None,
    }
    if target := report["target"]:
        facts["target"] = (
            f"{target['sqnr_db']:g} dB {'met' if target['met'] else 'missed'}: "
            f"{target['before_db']:.1f} dB became {target['reached_db']:.1f} dB, "
            f"on {target['measured_on']}"
        )
    return facts
