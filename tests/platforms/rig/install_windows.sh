#!/bin/bash
# Installs Wine, and for it Windows' own Python, PowerShell and wheels. Run it as root on Debian.
set -euo pipefail
cd "$(dirname "$0")/../../.."

rig=$PWD/build/platforms/windows
packages=(wine64 binutils-mingw-w64-x86-64 bubblewrap)
mkdir -p "$rig"

if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${packages[@]}"
fi

for_windows() {
    micromamba create -q -y --always-copy --platform win-64 -p "$rig/$1" -c conda-forge "$2"
}
# From 3.12 on, Python asks WMI about the system in a way that Wine 8 lacks.
if [ ! -e "$rig/python/python.exe" ]; then
    for_windows python python=3.11
    # micromamba lays pure packages out for Linux, and Windows would take this folder for Lib.
    rm -rf "$rig/python/lib"
fi
[ -d "$rig/powershell" ] || for_windows powershell powershell=7.5

.venv/bin/uv pip install --quiet --python .venv/bin/python --link-mode copy --compile-bytecode \
    --python-platform x86_64-pc-windows-msvc --python-version 3.11 \
    --target "$rig/python/Lib/site-packages" \
    --editable '.[cluster,images]' hypothesis pytest pytest-timeout
echo "Z:$PWD/src" >"$rig/python/Lib/site-packages/qairt.pth"

# Wheels written in Rust take random bytes from a library that Wine 8 has under an older name.
printf 'EXPORTS\nProcessPrng=advapi32.SystemFunction036\n' >"$rig/random.def"
x86_64-w64-mingw32-ld --shared --entry=0 -o "$rig/python/bcryptprimitives.dll" "$rig/random.def"
