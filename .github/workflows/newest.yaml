# Tries the newest release of each library that the hook adapts, before users do.
name: newest
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:
permissions: {contents: read}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0}
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for PyTorch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # The tests make namespaces and mounts.
      - run: sudo --preserve-env env "PATH=$PATH" make test-newest
      - name: Show what was tried
        if: always()
        run: git diff docs/versions.md
