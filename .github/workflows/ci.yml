name: CI

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    runs-on: ${{ matrix.os || 'ubuntu-latest' }}
    continue-on-error: ${{ matrix.os != null }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - {toxenv: py315-test}
          - {toxenv: oldestdeps}
          - {toxenv: codestyle}
          - {toxenv: build_docs}
          - {toxenv: package}
          # Not yet run: the package has only been tested on Linux.
          - {toxenv: py315-test, os: macos-latest}
          - {toxenv: py315-test, os: windows-latest}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: pip install tox
      - run: tox -e ${{ matrix.toxenv }}
