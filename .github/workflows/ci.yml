name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - name: Install the CPU build of torch, which is several GB smaller
        run: |
          python -m venv .venv
          .venv/bin/pip install "$(grep '^torch==' requirements.txt)" --index-url https://download.pytorch.org/whl/cpu
          python -m venv .venv-floors
          floor=$(sed -n 's/.*"torch>=\([0-9.]*\).*/\1/p' pyproject.toml)
          .venv-floors/bin/pip install "torch==$floor" --index-url https://download.pytorch.org/whl/cpu
      - run: .ci/run
