PYTHON ?= python3
BIN := .venv/bin
PROTOC := PATH="$(CURDIR)/.venv-protoc/bin:$$PATH" .venv-protoc/bin/python -m grpc_tools.protoc
generate = $(PROTOC) -I proto --python_out=$(1) --grpc_python_out=$(1) \
	--mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) proto/epaup_proto/v1/*.proto

.PHONY: demo test test-quantised lint proto proto-check bench pictures

demo: .venv/.peft
	$(BIN)/python examples/demo.py

test: lint proto-check
	$(BIN)/pytest -n 2 --dist loadfile

# In a folder of their own, since transformers and PEFT would import them in every other test.
test-quantised: .venv/.test
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/quantisers \
		bitsandbytes==0.51.0 torchao==0.18.0
	PYTHONPATH=.venv/quantisers $(BIN)/pytest tests/receiver/engines/pytorch/test_given_base.py

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m benchmarks.step

pictures: .venv/.bench
	$(BIN)/python -m benchmarks.step --chart docs/images/step.png
	$(BIN)/python -m benchmarks.recording docs/images/demo.svg $(BIN)/python -u examples/demo.py

proto: .venv-protoc/.ready
	$(call generate,proto)

proto-check: .venv-protoc/.ready
	rm -rf build/proto && mkdir -p build/proto
	$(call generate,build/proto)
	diff -r -x '*.proto' -x '__*' build/proto/epaup_proto/v1 proto/epaup_proto/v1

include cluster.mk engines.mk

# .venv/.EXTRA records that the package is installed with that extra.
.venv/.%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@

# An older generator, kept apart: its code imports beside the protobuf that engines pin.
.venv-protoc/.ready:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install --quiet grpcio-tools==1.71.0 mypy-protobuf==3.6.0
	touch $@
