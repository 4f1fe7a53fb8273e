name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        job:
          [lint, docs, tests, small, bounds, processors, pretend_cuda, triton, addons, lowest, package]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: matrix.job == 'addons' || matrix.job == 'lowest'
        uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run ${{ matrix.job }}
