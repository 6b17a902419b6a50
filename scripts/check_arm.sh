#!/bin/bash
# Runs tests/platforms/on_arm: an Arm board without an NPU, under qemu. Run it as root on Debian.
set -euo pipefail
cd "$(dirname "$0")/.."
export ORT_DISABLE_TELEMETRY=1

make .venv/dev.stamp
bash .ci/rigs/devices.sh
tests/platforms/rig/install_arm.sh
tests/platforms/rig/with_arm.sh .venv/bin/pytest --tb=short tests/platforms/on_arm "$@"
