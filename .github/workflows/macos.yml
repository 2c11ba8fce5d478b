# Builds with Apple's clang and libc++, and gives the generated MSL to Apple's compiler and a hosted runner's GPU.
name: macOS
on: [push, pull_request]
permissions:
  contents: read
jobs:
  metal:
    runs-on: macos-26
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: ./run test tests/python/test_metal.py tests/python/test_matrices.py tests/python/test_cpu.py
      - run: ./run selftest --target metal4
