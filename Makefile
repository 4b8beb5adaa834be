PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PEER := torch==2.9.1 'datasets>=4' psutil fastapi httptools uvicorn uvloop

.PHONY: demo test lint light bench peers

# uv resolves and installs in seconds; the environment keeps pip for everything else.
.venv/%.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[$*]'
	touch $@

demo: .venv/train.installed
	$(BIN)/autorel fit data=demo data.vague=true stage.epochs=2 stage.pairs=20000 target.max_drop=0.003 workdir=runs/demo
	$(BIN)/autorel annotate workdir=runs/demo input=docs/demo_pairs.csv output=runs/demo/graded.csv
	@cat runs/demo/graded.csv
	@echo "The report is in runs/demo/report/report.html"

test: .venv/dev.installed
	$(BIN)/pytest -n 2

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The install without extras, at the newest versions that it allows: there, transformers holds none of them back.
# It has the stable Hydra, which the tests lack. The sweep runs its composer and its parser.
light: .venv/dev.installed
	rm -rf runs/light && mkdir -p runs && cp -r tests/stored/format1 runs/light
	$(BIN)/uv venv --quiet --python $(BIN)/python runs/light/env
	$(BIN)/uv pip install --quiet --python runs/light/env --reinstall-package autorel .
	cd runs/light && env/bin/autorel annotate workdir=work input=pairs.csv output=graded.xlsx
	cd runs/light && env/bin/autorel review workdir=work input=graded.xlsx output=queue.csv
	cd runs/light && env/bin/autorel cascade workdir=work && env/bin/autorel evaluate workdir=work
	cd runs/light && env/bin/autorel cascade --multirun workdir=work experiment=cpu 'seed=range(1,3)'
	$(BIN)/uv pip install --quiet --python runs/light/env '.[serve]'
	cd runs/light && env/bin/python ../../tests/serve_without_torch.py

bench: .venv/bench.installed

# sentence-transformers' ONNX extra pins an older release than its OpenVINO extra, and both export with an older torch.
peers: bench
	$(BIN)/uv venv --allow-existing .peers/openvino && $(BIN)/uv venv --allow-existing .peers/onnx
	$(BIN)/uv pip install --python .peers/openvino 'sentence-transformers[openvino]>=6.3' $(PEER)
	$(BIN)/uv pip install --python .peers/onnx 'sentence-transformers[onnx]' $(PEER)
