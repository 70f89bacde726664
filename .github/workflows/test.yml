# Runs ci/test on each push, and all of ci/test full once a week or on request.
name: test
on:
  push:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  plain:
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # the compatibility tests take earlier releases from the history
          persist-credentials: false
      - name: Make room for the images
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet
      - run: sudo ci/test

  full:
    if: github.event_name != 'push'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
          persist-credentials: false
      - name: Make room for the images
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet
      - run: sudo ci/test full --shard ${{ matrix.shard }}/${{ strategy.job-total }}
