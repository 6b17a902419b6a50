#!/usr/bin/env bash
# Runs the tests in two fresh environments: the oldest dependencies that pyproject.toml allows, and
# the newest Python that Qualcomm's wheel supports.
# usage: scripts/check_versions.sh NEWEST_PYTHON [PYTEST_ARGUMENT...]   (after `make test`)
set -euo pipefail
cd "$(dirname "$0")/.."
newest=$1
shift
uv=.venv/bin/uv
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export ORT_DISABLE_TELEMETRY=1
unset PYTHONDONTWRITEBYTECODE

$uv pip compile --quiet --python .venv/bin/python --resolution lowest-direct --all-extras \
    --no-deps pyproject.toml --output-file "$work/oldest.txt" >/dev/null
: >"$work/newest.txt"

for name in oldest newest; do
    [ $name = oldest ] && python=.venv/bin/python || python=$newest
    $uv venv --quiet --seed --python "$python" "$work/$name"
    $uv pip install --quiet --python "$work/$name" --constraints "$work/$name.txt" \
        --editable '.[cluster,gpu,images,llm,tflite,torch]' --group dev
    echo "== $name: $("$work/$name/bin/python" -V)" $(grep -v '^ *#' "$work/$name.txt")
    "$work/$name/bin/pytest" --quiet --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
done
