"""`qairt estimate`."""

from qairt._cli import options, output


def command(
    model_path: options.ModelPath,
    chip: options.Chip = None,
    *,
    conversion: options.Conversion,
    allow_cpu_fallback: options.CpuFallback = False,
    config: options.ConfigFile = None,
    as_json: options.Json = False,
) -> None:
    """Give Qualcomm's estimate of a model's time on a chip, by default SM8650.

    It needs no device, and is no measurement: `qairt bench --device` makes one.
    """
    import qairt
    from qairt._cli import loading

    with output.show_spinner(f"Estimating {model_path.name}"):
        model, settings = loading.open_model(model_path, conversion), None
        if config or allow_cpu_fallback:
            fields = (
                loading.read_config_fields(qairt.CompileConfig, config, "HTP") if config else {}
            )
            fields |= {"backend": "HTP", "allow_cpu_fallback": allow_cpu_fallback}
            settings = qairt.CompileConfig(**fields)
        estimate = qairt.estimate(model, soc_details=chip, config=settings)
    if as_json:
        output.print_json(estimate.to_dict())
    else:
        print(output.escape(estimate))
