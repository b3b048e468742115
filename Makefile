BIN := .venv/bin
PYTHON := $(abspath $(BIN))/python
ON_CLUSTER := hack/cluster/run.sh $(PYTHON)
# In a PID namespace, no engine outlives the tests, however they end.
CONTAINED := unshare --pid --fork --kill-child --mount-proc $(PYTHON)
LAB := dev nccl vllm cluster product
OLDER := vllm-0.17.1 vllm-0.26.0 vllm-0.34.0 sglang-0.5.9 sglang-0.5.20

.PHONY: demo test test-all test-quick test-gpu lint generate bench clean _test-light _test-cluster

demo:
	@hack/cluster/check.sh
	@hack/install.sh $(LAB) model
	@$(ON_CLUSTER) -m hack.demo

test: lint
	@hack/cluster/check.sh
	hack/install.sh $(LAB) sglang swift model
	$(CONTAINED) -m pytest -m "engine and not extended"
	$(MAKE) -j2 --output-sync --no-print-directory _test-light _test-cluster

# These two run side by side, since both spend much of their time waiting.
_test-light:
	$(CONTAINED) -m pytest -m "not (engine or cluster or extended)"

_test-cluster:
	$(ON_CLUSTER) -m pytest -m "cluster and not extended"

test-all: test
	hack/install-older.sh $(OLDER)
	$(CONTAINED) -m pytest -m "extended and not cluster"
	$(ON_CLUSTER) -m pytest -m "extended and cluster"

# For daily work: no torch process, engine or cluster.
test-quick: lint
	$(PYTHON) -m pytest -q -m "not (slow or engine or cluster or gpu)"

test-gpu:
	@hack/install.sh dev
	$(PYTHON) -m pytest -m gpu

lint:
	@hack/install.sh dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(PYTHON) hack/generate.py --check

generate:
	@hack/install.sh dev
	$(PYTHON) hack/generate.py

bench:
	@hack/cluster/check.sh
	@hack/install.sh $(LAB) sglang model
	rm -f build/bench.json
	$(PYTHON) -m benchmarks.publish
	$(PYTHON) -m benchmarks.merge_memory
	benchmarks/isolated.sh $(PYTHON) -m benchmarks.broadcast $(ARGS)
	benchmarks/isolated.sh $(PYTHON) -m benchmarks.relay
	benchmarks/isolated.sh $(PYTHON) -m benchmarks.pause
	$(ON_CLUSTER) -m benchmarks.overhead
	$(PYTHON) -m benchmarks.results

clean:
	rm -rf .venv build dist
