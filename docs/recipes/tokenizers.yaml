# For meta-pytorch/tokenizers at commit 39a6b27e, and its workflow pull.yml.

defaults:
  host: true
  timeout: 90m

runtimes:
  linux:
    runner: ubuntu-latest                       # yours
  windows:
    runner: windows-latest                      # yours
    shell: pwsh
    env: {CMAKE_GENERATOR_TOOLSET: ClangCL}

suites:
  cpp:
    runtime: ${{ matrix.system }}
    matrix: {system: [linux, windows]}
    run:
      - cmake -S test -B build/test -DCMAKE_BUILD_TYPE=Debug
      - cmake --build build/test --config Debug --parallel
      - ctest --test-dir build/test --build-config Debug --no-tests=error --output-on-failure
  python:
    runtime: ${{ matrix.system }}
    matrix: {system: [linux, windows]}
    setup: &install
      - run: pip install pytest protobuf blobfile "transformers>=4.53.1"
        inputs: []
      - pip install -v .
    run: pytest
  hold:                                         # keeps a failed runner alive, to log in to it
    runtime: windows
    manual: true
    setup: *install
    run: try { pytest } catch { Start-Sleep -Seconds 600; throw }

ci:
  push:
    push: true
    submodules: true
    cancel: true
    python: python
    install: pip install ./tools/matrixkit      # yours
