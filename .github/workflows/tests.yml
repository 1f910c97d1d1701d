name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11", marks: "" }
          - { os: ubuntu-latest, python: "3.13", marks: "" }
          # The emulator needs Linux, and a hosted Mac's virtual GPU says little about a real one.
          - { os: macos-latest, python: "3.13", marks: not emulated and not hardware }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      # `make test` installs llama.cpp with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make lint
        if: matrix.python == '3.11'
      - run: make test
        env:
          MARKS: ${{ matrix.marks }}

  windows:
    runs-on: windows-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install '.[test]' --config-settings=cmake.args=-TClangCL
      - run: python -m pytest --numprocesses=logical '@tests/windows/selection.txt'
