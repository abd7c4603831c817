name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 5 * * 1"

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        # .ci/run gives the oldest Python the lowest declared versions, and the other the newest.
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: bash .ci/run ${{ matrix.python }}
        env:
          # The prepared real data and reference fits are not in the repository, so their tests skip here.
          MUFACTOR_REQUIRE_TEST_DATA: ""

  pre-releases:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install --pre -e ".[test]" && python -m pytest
