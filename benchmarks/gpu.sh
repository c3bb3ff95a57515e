#!/usr/bin/env bash
# The GPU tests and benchmarks, on a machine with PyTorch, transformers, a GPU and no network.
#
#   benchmarks/gpu.sh wheels [3.12]    with a network, after `make test`: fill build/gpu-wheels
#                                      for that Python on x86-64 Linux. Carry it with the source.
#   benchmarks/gpu.sh                  on the GPU machine: all three of these
#   benchmarks/gpu.sh tests [OPTIONS]  OPTIONS go to pytest
#   benchmarks/gpu.sh load [OPTIONS]   to benchmarks/cuda.py
#   benchmarks/gpu.sh step [OPTIONS]   to benchmarks/step.py
set -euo pipefail
cd "$(dirname "$0")/.."
wheels=build/gpu-wheels
part=${1:-all}
shift || true

if [[ $part == wheels ]]; then
    # The versions that the tests pass with here. The rest comes with any PyTorch and transformers.
    wanted='aiohappyeyeballs|aiohttp|aiosignal|attrs|frozenlist|multidict|propcache|yarl'
    wanted+='|anyio|certifi|h11|httpcore2?|httpx2?|idna|truststore'
    wanted+='|blake3|xxhash|zstandard|cffi|cryptography|pycparser|ml.dtypes|msgspec|regex'
    wanted+='|grpcio|grpcio.health.checking|grpcio.reflection|protobuf|prometheus.client|sqlalchemy'
    wanted+='|click|markdown.it.py|mdurl|platformdirs|pygments|rich|typing.extensions'
    wanted+='|accelerate|huggingface.hub|kernels|peft|safetensors|tokenizers|tomlkit|transformers'
    wanted+='|iniconfig|pluggy|psutil|pytest|pytest-timeout'
    pinned=$(.venv/bin/python -m pip list --format=freeze | grep -iE "^($wanted)==")
    platforms=(--platform manylinux2014_x86_64)
    for glibc in 17 24 26 27 28 34; do platforms+=(--platform "manylinux_2_${glibc}_x86_64"); done
    rm -rf "$wheels"
    # shellcheck disable=SC2086
    .venv/bin/python -m pip download --quiet --no-deps --only-binary=:all: \
        --python-version "${1:-3.12}" "${platforms[@]}" --dest "$wheels" $pinned fastsafetensors
    du -sh "$wheels"
    exit
fi

if [[ ! $part =~ ^(all|tests|load|step)$ ]]; then
    echo "error: $part is not one of wheels, tests, load and step" >&2
    exit 2
fi
if ! compgen -G "$wheels/*.whl" > /dev/null; then
    echo "error: $wheels is empty; fill it with \`benchmarks/gpu.sh wheels\`" >&2
    exit 2
fi
python=${PYTHON:-python3}
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
"$python" -m pip install --quiet --no-index --no-deps --target "$site" "$wheels"/*.whl
export PYTHONPATH="$site:.:transmitter:receiver:proto" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

status=0
if [[ $part == all || $part == tests ]]; then
    PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$python" -m pytest --noconftest -p pytest_timeout -q \
        tests/receiver/mapping/test_gpu.py tests/transmitter/read/test_live_gpu.py \
        tests/receiver/vllm_plugin/test_views.py "$@" || status=$?
fi
if [[ $part == all || $part == load ]]; then
    "$python" -m benchmarks.cuda "$@" || status=$?
fi
if [[ $part == all || $part == step ]]; then
    "$python" -m benchmarks.step --device cuda "$@" || status=$?
fi
exit $status
