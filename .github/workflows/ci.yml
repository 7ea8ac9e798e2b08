name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    if: github.event_name != 'schedule'
    strategy:
      fail-fast: false
      matrix:
        target: [lint, docs, test, test-versions, test-trainers]
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last one is the default. The oldest SDKs and TensorFlow need 3.10.
          python-version: |
            3.10
            3.11
      - name: Make room for the frameworks' environments
        if: matrix.target == 'test-trainers'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - if: matrix.target == 'test-versions'
        run: .ci/install-chromium
      - run: make ${{ matrix.target }}

  newest-sdks:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-newest
