PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PARALLEL := -n auto --maxprocesses 4 --dist loadfile

# Each worker process imports trackhub again, which is slow without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-versions test-trainers test-newest lint docs bench chaos

# A repository of its own, since DVC's commands pass over a folder that git ignores.
demo: .venv/.demo
	git -c init.defaultBranch=main init --quiet demo
	cd demo && "$(BIN)/python" ../examples/digits.py
	cd demo && "$(BIN)/trackhub" run --project digits --to dvclive,mlflow,wandb -- "$(BIN)/python" ../examples/unmodified.py

test: .venv/.dev
	"$(BIN)/python" -m pytest $(PARALLEL) -m "not slow"

test-versions: .venv/.dev
	"$(BIN)/python" -m pytest $(PARALLEL) -m slow
	"$(BIN)/nox" -s floors servers

test-trainers: .venv/.dev
	"$(BIN)/nox"

# With pre-releases, to hear of a change in an SDK before users meet it.
test-newest: .venv/.dev
	"$(BIN)/python" -m pip install --upgrade --pre dvc dvclive mlflow tensorboard trackio wandb
	"$(BIN)/python" -m pytest $(PARALLEL) plugins tests/project tests/testing

# The site is in site/.
docs: .venv/.dev
	"$(BIN)/mkdocs" build

lint: .venv/.dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

# For example: make bench ARGS="calls loop"
bench: .venv/.dev
	"$(BIN)/nox" -s bench -- $(ARGS)

chaos: .venv/.dev
	"$(BIN)/python" benchmarks/chaos.py

.venv/.demo: pyproject.toml examples/requirements.txt
	test -x "$(BIN)/python" || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --editable ".[all,system]" -r examples/requirements.txt
	touch $@

.venv/.dev: .venv/.demo requirements-dev.txt
	"$(BIN)/python" -m pip install --editable ".[report,trackio]" -r requirements-dev.txt
	touch $@
