#!/usr/bin/env bash
# The GPU tests and benchmarks/cuda.py, on a machine with PyTorch, a GPU and no network.
#
#   benchmarks/gpu.sh wheels [3.12]   with a network, after `make test`: fill build/gpu-wheels
#                                     for that Python on x86-64 Linux. Carry it with the source.
#   benchmarks/gpu.sh [OPTIONS]       on the GPU machine. OPTIONS go to benchmarks/cuda.py.
set -euo pipefail
cd "$(dirname "$0")/.."
wheels=build/gpu-wheels

if [[ ${1:-} == wheels ]]; then
    # The versions that the tests pass with here. The rest comes with any PyTorch and transformers.
    wanted='cffi|cryptography|grpcio|h11|httpcore2|httpx2|huggingface.hub|ml.dtypes|peft|platformdirs'
    wanted+='|protobuf|psutil|pycparser|pytest|pytest-timeout|regex|safetensors|starlette|tokenizers'
    wanted+='|transformers|truststore|uvicorn|xxhash|zstandard|accelerate|anyio|idna|typing.extensions'
    wanted+='|click|kernels|tomlkit'
    pinned=$(.venv/bin/pip list --format=freeze | grep -iE "^($wanted)==")
    platforms=(--platform manylinux2014_x86_64)
    for glibc in 17 24 26 27 28 34; do platforms+=(--platform "manylinux_2_${glibc}_x86_64"); done
    rm -rf "$wheels"
    # shellcheck disable=SC2086
    .venv/bin/pip download --quiet --no-deps --only-binary=:all: --python-version "${2:-3.12}" \
        "${platforms[@]}" --dest "$wheels" $pinned fastsafetensors
    du -sh "$wheels"
    exit
fi

python=${PYTHON:-python3}
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
if ! compgen -G "$wheels/*.whl" > /dev/null; then
    echo "error: $wheels is empty; fill it with \`benchmarks/gpu.sh wheels\`" >&2
    exit 2
fi
"$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$site" "$wheels"/*.whl
export PYTHONPATH="$site:.:transmitter:receiver:proto" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

status=0
PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$python" -m pytest --noconftest -p pytest_timeout -q \
    tests/receiver/mapping/test_gpu.py || status=$?
"$python" -m benchmarks.cuda "$@" || status=$?
exit $status
