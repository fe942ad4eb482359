name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - name: Make room for the environments with torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run

  thorough-tests:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - name: Make room for the environments with torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make test-slow ARGS="-m thorough"

  release-tests:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - name: Make room for the environments with torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make release-test
      - if: always()
        uses: actions/upload-artifact@v4
        with: {name: verdicts, path: "runs/**/test_results.*"}
