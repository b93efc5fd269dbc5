name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  tests:
    uses: $/.github/workflows/sharded.yml
    with:
      python-version: "3.15"
      install: |
        pip install -e '.[dev]'
        playwright install --with-deps chromium
      shards: 3
      args: --continue-through-error --thorough

  core:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", dependencies: lowest }
          - { python: "3.x", dependencies: latest }
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: ${{ matrix.python }}
          check-latest: true
      - run: .ci/core python "$DEPENDENCIES"
        env:
          DEPENDENCIES: ${{ matrix.dependencies }}

  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.15"
      - run: pip install -e '.[dev]'
      - run: ruff format --check && ruff check && mypy && lint-imports && zizmor --offline .github
