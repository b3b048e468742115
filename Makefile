BIN := .venv/bin
PYTHON := $(abspath $(BIN))/python
ON_CLUSTER := hack/cluster/run.sh $(PYTHON)
# In a PID namespace, no engine outlives the tests, however they end.
CONTAINED := unshare --pid --fork --kill-child --mount-proc $(PYTHON)
LAB := dev nccl vllm model cluster product

.PHONY: demo test test-quick test-gpu lint generate bench clean

demo:
	@hack/cluster/check.sh
	@hack/install.sh $(LAB)
	@$(ON_CLUSTER) -m hack.demo

test: lint
	@hack/cluster/check.sh
	hack/install.sh $(LAB) sglang
	$(CONTAINED) -m pytest -m "not cluster"
	$(ON_CLUSTER) -m pytest -m cluster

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
	benchmarks/isolated.sh $(PYTHON) -m benchmarks.broadcast $(ARGS)

clean:
	rm -rf .venv build dist
