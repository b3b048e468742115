BIN := .venv/bin
PYTHON := $(abspath $(BIN))/python
ON_CLUSTER := hack/cluster/run.sh $(PYTHON)
# In a PID namespace, no engine outlives the tests, however they end.
CONTAINED := unshare --pid --fork --kill-child --mount-proc $(PYTHON)
LAB := dev nccl vllm cluster product
OLDER := vllm-0.17.1 vllm-0.26.0 vllm-0.34.0 sglang-0.5.9 sglang-0.5.20

.PHONY: demo test test-all test-quick test-gpu lint generate bench clean

demo:
	@hack/cluster/check.sh
	@hack/install.sh $(LAB) model
	@$(ON_CLUSTER) -m hack.demo

test: lint
	@hack/cluster/check.sh
	hack/install.sh $(LAB) sglang swift
	$(CONTAINED) -m pytest -m "not cluster and not extended"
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
	@hack/install.sh dev nccl vllm model
	rm -f build/bench.json
	$(PYTHON) -m benchmarks.publish
	$(PYTHON) -m benchmarks.merge_memory
	benchmarks/isolated.sh $(PYTHON) -m benchmarks.broadcast $(ARGS)

clean:
	rm -rf .venv build dist
