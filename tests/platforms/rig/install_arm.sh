#!/bin/bash
# Installs qemu-user, and for it Debian's arm64 Python and the aarch64 wheels. Run it as root.
set -euo pipefail
cd "$(dirname "$0")/../../.."

rig=$PWD/build/platforms/arm
mkdir -p "$rig"

if ! dpkg -s qemu-user >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends qemu-user
fi

# The packages are unpacked, with lists of their own, so that this system's stay as they are.
if [ ! -d "$rig/root" ]; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    mkdir -p "$work/lists/partial" "$work/cache/archives/partial"
    touch "$work/status"
    private=(-o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root
        -o "Dir::State::Lists=$work/lists" -o "Dir::State::Status=$work/status"
        -o "Dir::Cache=$work/cache" -o Debug::NoLocking=1)
    apt-get "${private[@]}" -qq update
    apt-get "${private[@]}" -qq -y --download-only --no-install-recommends install \
        python3.11 python3-pip-whl libstdc++6 libatomic1
    for package in "$work"/cache/archives/*.deb; do dpkg -x "$package" "$work/root"; done
    mv "$work/root" "$rig/root"
fi

# Arm programs read the processor's features here, and would crash on an x86's list.
mkdir -p "$rig/root/proc"
for core in 0 1; do
    printf '%s\t: %s\n' processor $core BogoMIPS 38.40 \
        Features 'fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp' \
        'CPU implementer' 0x41 'CPU architecture' 8 'CPU variant' 0x4 'CPU part' 0xd0b 'CPU revision' 1
    echo
done >"$rig/root/proc/cpuinfo"

# qemu-user starts no other Arm program by itself, so Python is told that this script is itself.
cat >"$rig/root/usr/bin/python3" <<'END'
#!/bin/sh
root=$(dirname "$0")/../..
exec qemu-aarch64 -cpu cortex-a76 -L "$root" -0 "$0" "$root/usr/bin/python3.11" "$@"
END
chmod +x "$rig/root/usr/bin/python3"

# The Arm Python's own pip chooses the wheels, as it would on a board. That takes minutes.
pip=("$rig/root/usr/bin/python3" "$(echo "$rig"/root/usr/share/python-wheels/pip-*.whl)/pip")
.venv/bin/python -m build --wheel --no-isolation --outdir "$rig/ours" >/dev/null 2>&1
options=(--quiet --no-compile --only-binary=:all: --upgrade --target "$rig/packages")
[ ! -d "$rig/packages" ] || options+=(--no-deps)
"${pip[@]}" install "${options[@]}" "$rig"/ours/*.whl
.venv/bin/python -m compileall -qq "$rig/packages" "$rig/root/usr/lib/python3.11" || true

# For `qairt fetch-runtime --from`, since the rig has no network.
version=$(.venv/bin/python -c 'import importlib.metadata as m; print(m.version("onnxruntime-qnn"))')
[ -d "$rig/wheels" ] || .venv/bin/python -m pip download --quiet --no-deps --only-binary=:all: \
    --python-version 3.12 --platform manylinux_2_34_aarch64 --dest "$rig/wheels" "onnxruntime-qnn==$version"
