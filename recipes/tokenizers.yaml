# For meta-pytorch/tokenizers at commit 39a6b27e, and its workflow pull.yml.
#
# Each system has a C++ cell and a Python cell, which share that system's job. Submodules are part
# of each cell's source. On your own machine, run one system's cells: matrixkit run "*/linux". See
# docs/windows.md for what has been tested there.
#
# The workflow sleeps ten minutes after a failure, so that someone can log in. For that, start the
# cell hold by hand, or run the failed cell on your own machine with 'matrixkit repro'.
#
# Problems of the workflow that this avoids:
# - An unquoted >= became a redirection. 'matrixkit check' finds that in shell scripts
#   (unquoted-version).
# - A failing ctest inside an && list did not stop the script. Here each item of run is checked.
# - Windows quoting split two arguments into 28. Here the script goes to pwsh as a file, and each of
#   args arrives whole.
# - The exit codes of native commands went unchecked. Under shell: pwsh, any but 0 fails the cell.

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
