"""`qairt.convert`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from qairt._compiler.conversion import convert_model, make_examples
from qairt._compiler.request import ConvertOptions, TensorRequest
from qairt._core.errors import ArgumentError, cite, suggest
from qairt._core.preprocess import ImagePreprocess
from qairt._core.tensors import Array, to_numpy
from qairt._frontends.selection import select_frontend
from qairt._quantization.driver import quantize_source
from qairt._quantization.recipe import Recipe
from qairt._runtime.samples import add_samples, join_samples, prepare_files, require_batch
from qairt.api.configs._backend import parse_backend
from qairt.api.configs.common import ExecutionInputData
from qairt.api.converter.converter_config import CalibrationConfig, ConverterConfig
from qairt.api.model import Model

if TYPE_CHECKING:
    from qairt._frontends.interface import Convertible

_TENSOR_CONFIGS = ("input_tensor_config", "output_tensor_config")


def convert(
    model: "Convertible",
    *,
    calibration_config: CalibrationConfig | None = None,
    encodings: str | os.PathLike[str] | None = None,
    samples: ExecutionInputData | None = None,
    constant_inputs: Mapping[str, Any] | None = None,
    **fields: Any,
) -> Model:
    """Read a model, fix its shapes, simplify it and, if asked, quantize it.

    Args:
        model: An .onnx, .tflite, .pt2 or TorchScript file; or an `onnx.ModelProto`, a
            `torch.nn.Module` or an `ExportedProgram`.
        calibration_config: The data and the precisions with which to quantize.
        encodings: A file of AIMET's encodings, with which to quantize.
        samples: Typical inputs, from which repairs measure ranges. A module is exported on them.
        constant_inputs: Values for inputs that become constants.
        **fields: Fields of `ConverterConfig`.

    Returns:
        The model, to call, to compile or to save.

    Raises:
        QairtError: The file is not a whole model, the export fails, or an option or a sample does
            not fit.
    """
    settings = ConverterConfig(**fields)
    options = _make_options(settings, constant_inputs)
    dataset, preprocess = (getattr(calibration_config, n, None) for n in ("dataset", "preprocess"))
    if isinstance(preprocess, ImagePreprocess):
        if options.preprocess not in (None, preprocess):
            raise ArgumentError("`preprocess` and calibration_config's differ. Give it only once.")
        options = replace(options, preprocess=preprocess)
    elif preprocess is not None and dataset is not None:
        dataset = prepare_files(dataset, preprocess)
    frontend = select_frontend(model, make_examples(options, samples, dataset))
    source = convert_model(frontend, options)
    if samples is not None:
        source = add_samples(source, frontend.samples or samples)
    if calibration_config is not None or encodings is not None:
        config = CalibrationConfig() if calibration_config is None else calibration_config
        if samples is None:
            dataset = frontend.samples or dataset
        data = (dataset, config.num_of_samples)
        if config.batch_size is not None:
            require_batch(source.spec, config.batch_size)
        if (config.batch_size or 1) > 1 and config.dataset is not None:
            data = (join_samples(*data, source.spec, config.batch_size or 1), None)
        source = quantize_source(source, _make_recipe(config), *data, encodings, config.executor)
    converted = Model._wrap(source)
    converted._made_for = parse_backend(settings.backend or "HTP")
    return converted


def _make_options(config: ConverterConfig, constants: Mapping[str, Any] | None) -> ConvertOptions:
    if not isinstance(constants, Mapping | None):
        raise ArgumentError(
            f"constant_inputs is {constants!r}. Expected a dict of names and values."
        )
    arrays = {name: _to_array(name, value) for name, value in (constants or {}).items()}
    configs = [_read_io_config(config.io_config), config] if config.io_config else [config]
    inputs: dict[str, TensorRequest] = {}
    outputs: dict[str, TensorRequest] = {}
    for each in configs:
        tensors_in, tensors_out = each.input_tensor_config or [], each.output_tensor_config or []
        _require_distinct("input_tensor_config", (tensor.name for tensor in tensors_in))
        _require_distinct("output_tensor_config", (tensor.name for tensor in tensors_out))
        inputs |= {t.name: TensorRequest(t.name, t.shape, t.layout, t.datatype) for t in tensors_in}
        outputs |= {
            t.name: TensorRequest(t.name, None, t.layout, t.datatype, t.optional)
            for t in tensors_out
        }
    symbols = sorted(set(config.define_symbol or ()))
    _require_distinct("define_symbol", (name for name, _ in symbols))
    preserved = config.preserve_io_datatype
    return ConvertOptions(
        config.batch,
        tuple(symbols),
        tuple(inputs.values()),
        tuple(outputs.values()),
        arrays,
        config.create_custom_io,
        None if preserved == "all" else tuple(preserved or ()),
        tuple(dict.fromkeys(config.start_at or ())),
        tuple(dict.fromkeys(config.end_at or ())),
        config.float_precision == 16,
        config.preprocess,
        config.fold_preprocess,
    )


def _make_recipe(config: CalibrationConfig) -> Recipe:
    method = config.act_calibration_method
    if method != "percentile" and config.percentile_calibration_value != Recipe.percentile:
        raise ArgumentError(
            f"percentile_calibration_value has no effect on the method {method!r}. "
            "Set act_calibration_method='percentile', or leave the value out."
        )
    return Recipe(
        activation_bits=config.act_precision,
        weight_bits=config.weights_precision,
        bias_bits=config.bias_precision,
        method=method,
        percentile=config.percentile_calibration_value,
        per_channel=config.per_channel_quantization,
        block_size=config.block_size,
        target_sqnr_db=config.target_sqnr_db,
        state=dict(config.state or {}),
        algorithms=None if config.algorithms == "auto" else tuple(sorted({*config.algorithms})),
        is_method_given="act_calibration_method" in config.model_fields_set,
    )


def _to_array(name: str, value: Any) -> Array:
    try:
        return to_numpy(value)
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"constant_inputs[{name!r}] is not an array: {error}") from None


def _read_io_config(path: Path) -> ConverterConfig:
    from qairt._formats.text import read_config

    content = read_config(path)
    if not isinstance(content, dict):
        raise ArgumentError(f"{path} must hold the keys {cite(_TENSOR_CONFIGS)}.")
    if unknown := [key for key in content if key not in _TENSOR_CONFIGS]:
        raise ArgumentError(
            f"io_config {path} has the key {unknown[0]!r}. {suggest(unknown[0], _TENSOR_CONFIGS)}"
        )
    try:
        return ConverterConfig(**content)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        found = "" if isinstance(problem["input"], dict) else f" is {problem['input']!r}"
        raise ArgumentError(
            f"In io_config {path}, {place}{found}: {problem['msg'].removeprefix('Value error, ')}"
        ) from None


def _require_distinct(field: str, names: Iterable[str]) -> None:
    seen = list(names)
    if repeated := sorted({name for name in seen if seen.count(name) > 1}):
        raise ArgumentError(f"{field} has {cite(repeated)} more than once. Keep one of each.")
