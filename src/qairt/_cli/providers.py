"""`qairt providers`."""

from qairt._cli import options, output


def command(as_json: options.Json = False) -> None:
    """Start each of ONNX Runtime's execution providers, and say why the rest cannot run."""
    from qairt.providers import list_providers

    with output.show_spinner("Starting each provider"):
        providers = list_providers()
    if as_json:
        output.print_json([provider._asdict() for provider in providers])
        return
    rows = []
    for provider in sorted(providers, key=lambda provider: not provider.available):
        adapter = (provider.adapter or "") + (" (emulated)" if provider.emulated else "")
        reason = (provider.reason or "").removeprefix(f"The {provider.name} provider ")
        details = adapter if provider.available else reason[:1].upper() + reason[1:]
        rows.append((provider.name, "yes" if provider.available else "no", details))
    output.print_table(["provider", "available", "runs on, or why not"], rows)
