# For sgl-project/sglang at commit f4eac503 (2026-05-28). Save sglang_jobs.py beside it.
#
# Their ci_register finds 1,118 registrations in 825 test files. Here there are 1,129 cells, because
# 11 registrations run on both H200 and B200. Each cell gets its runner, install script and time
# limit from the workflow that selects it, and has that workflow's name as a tag. Of the cells:
# - 561 run, on NVIDIA GPUs or on CPUs.
# - 46 are skipped, because they are registered as disabled.
# - 459 are skipped, because this config has no runtime for them: 235 for AMD, 111 for Ascend, 109
#   for Xeon and 4 for Intel GPUs.
# - 63 are skipped, because no workflow selects their suite with their value of nightly.
# Tests that are not registered, such as those of sgl-kernel, diffusion and the router, are not
# covered. Nor is the build of a changed sgl-kernel: cells use the released one.
#
# Other differences:
# - On a pull request, their stage b waits for stage a, and c for b. Here all start at once, because
#   needs cannot join cells on different runners.
# - Their runners have no container for each job. Here each attempt starts from the snapshot.
# - A file that uses unittest has one result, not one for each test. It passes if all its tests
#   skip.
# - Shards are made even by earlier runs, not by est_time.

include:
  - run: python sglang_jobs.py
    inputs:
      - test/registered
      - python/sglang/jit_kernel
      - python/sglang/test/ci/ci_register.py
      - scripts/ci/runner_configs.yml
      - .github/workflows

defaults:
  workdir: test
  timeout: 20m
  env: {SGLANG_IS_IN_CI: "true"}
  forbid: "^Ran 0 tests"
  only_if_changed: ["!*.md", "!/docs/**"]

runtimes:
  cuda:
    image: nvidia/cuda:13.0.1-cudnn-devel-ubuntu24.04       # yours: one with Python
    accelerator: gpu
    env: {SGLANG_JIT_DEEPGEMM_FAST_WARMUP: "true"}
  cpu:
    image: python:3.10
    setup:
      - bash scripts/ci/utils/install_rust_protoc.sh
      - pip install uv
      - >-
        PATH="$HOME/.cargo/bin:$PATH" uv pip install --system -e "python[dev]"
        --index-strategy unsafe-best-match --prerelease allow

ci:
  x-common: &common
    install: pip install ./tools/matrixkit      # yours
    shards: 8
  pull: {<<: *common, pull_request: true, tag: pr-test or pr-test-jit-kernel}
  twice-daily:
    <<: *common
    schedule: "0 11,23 * * *"
    tag: pr-test or pr-test-jit-kernel or pr-test-extra
  nightly: {<<: *common, schedule: "0 0 * * *", tag: nightly-test-nvidia, timeout: 20h}
  weekly: {<<: *common, schedule: "0 0 * * 0", tag: weekly-test-nvidia}
