# `make test-cluster` runs the tests that need real servers, and the TypeScript client.
# It needs PostgreSQL, nginx with its stream module, SeaweedFS, grpcurl and Node: see docs/contributing.md.
TYPESCRIPT := examples/typescript

.PHONY: test-cluster vectors

test-cluster: .venv/.test $(TYPESCRIPT)/dist/fetch.js
	EPAUP_TEST_CLUSTER=1 $(BIN)/pytest -n 2 --dist loadfile tests/cluster tests/transmitter/storage \
		tests/system/test_export.py::test_to_and_from_a_bucket

$(TYPESCRIPT)/dist/fetch.js: $(TYPESCRIPT)/package-lock.json $(wildcard $(TYPESCRIPT)/src/*.ts)
	cd $(TYPESCRIPT) && npm ci --silent --ignore-scripts && npm run --silent build

# Makes the newest format's set. Those of released formats are what users hold: never remake them.
vectors: .venv/.test
	$(BIN)/python -m tests.vectors proto/vectors/format-3
