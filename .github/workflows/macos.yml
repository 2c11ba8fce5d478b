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
      - run: ./run test tests/python/targets/test_metal.py tests/python/language/test_matrices.py tests/python/targets/test_cpu.py
      # The runner's GPU is virtual and never takes the Metal 4 path, so only this step shows that text to Apple's compiler.
      - run: |
          xcrun metal --version || xcodebuild -downloadComponent MetalToolchain
          ./run python tests/python/targets/metal_check/write_texts.py build/msl
          for text in build/msl/metal/*.metal; do xcrun metal -std=metal3.0 -c "$text" -o "$text.air"; done
          for text in build/msl/metal4/*.metal; do xcrun metal -std=metal4.0 -mmacosx-version-min=26.2 -c "$text" -o "$text.air"; done
      - run: ./run selftest --target metal4
