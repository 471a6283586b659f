PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
C_FILES := $(shell find csrc -name '*.[ch]')

.PHONY: build test demo clean

build: $(VENV)/built

test: build
	$(BIN)/python -m pytest -n 3 -q

demo: build
	$(BIN)/jaccl run -n 4 --transport emulated -- $(BIN)/python examples/train.py
	$(BIN)/jaccl bench -n 4 --transport emulated -b 4 -e 4M -f 16

clean:
	rm -rf $(VENV) build dist src/jaccl/*.so src/*.egg-info

$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'setuptools>=70.1' 'numpy>=2.0'
	touch $@

$(VENV)/installed: $(VENV)/ready pyproject.toml
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable '.[test]'
	touch $@ $(VENV)/built

$(VENV)/built: $(VENV)/installed setup.py $(C_FILES)
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@
