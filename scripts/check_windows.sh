#!/bin/bash
# Runs the tests that depend on the platform under Wine, and then those that have it as a device.
# Run it as root on Debian.
set -euo pipefail
cd "$(dirname "$0")/.."
export ORT_DISABLE_TELEMETRY=1

make .venv/dev.stamp
bash .ci/rigs/devices.sh
tests/platforms/rig/install_windows.sh

on_windows=(
    tests/platforms/on_windows
    tests/core/test_{cache,calls,cli,files,mapped_weights,protocol,state,worker_sessions}.py
)
# Windows' Python cannot use a file of Linux as a standard stream, so it gets pipes.
tests/platforms/rig/with_wine.sh windows-python -m pytest --tb=line -p no:cacheprovider \
    "${on_windows[@]}" </dev/null 2>&1 | cat
tests/platforms/rig/with_wine.sh .venv/bin/pytest --tb=short tests/platforms/beside_windows
