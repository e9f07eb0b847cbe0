# For hpcaitech/ColossalAI at commit 4f9953be (2026-04-09). Other commits have other examples.
# The image and the time limit are older: that commit has 2.2.2-12.1.0, and 30 minutes.
#
# Their weekly workflow has a job for each of the 26 folders examples/<area>/<app>. Here there are
# 29 cells, with three nested scripts that never ran. Nineteen test nothing and are skipped; ten
# run.
# - The cells share one job, and are packed onto its GPUs. A failure does not stop the rest.
# - To run some by hand, type patterns into the workflow's form, or 'matrixkit run
#   examples/images/vit'.
# - Lark gets one message that lists the failures and links the run, not one for each failure.
#
# Problems of the workflow that this avoids:
# - Every job built the extensions, inside its time limit. Here setup runs once, under
#   setup_timeout, and editing an example does not repeat it.
# - A script that is absent or empty fails its cell, unless it has a skip. 'matrixkit check' finds
#   those that only echo, only install, or never run.
# - Two scripts pipe the launcher into tee and lack 'set -e', which check reports. Until that is
#   fixed, forbid fails them on a traceback.
# - Three examples use port 29505, several install conflicting versions of torch, and two write into
#   the source. Each attempt has its own network, and its own copy of the snapshot and the source.
# - The pull request filter missed shared files, and listed deleted folders. Here a file outside
#   every example selects them all, and cells come from the folders that exist.

defaults:
  runtime: cuda
  runner: [self-hosted, gpu]                    # yours
  devices: 4
  timeout: 10m

runtimes:
  cuda:
    image: hpcaitech/pytorch-cuda:2.1.0-12.1.0
    workspace: /matrixkit/workspace
    accelerator: gpu
    env: {NCCL_SHM_DISABLE: 1}
    setup:
      - run: pip install -v .
        env: {BUILD_EXT: 1}
        inputs: [setup.py, version.txt, README.md, requirements, colossalai, extensions]
        devices: 1                              # the extensions are built for the GPU that it sees

suites:
  examples:
    discover: {root: examples, dirs: "*/*", script: test_ci.sh}
  nested:                                       # no parent's script calls these
    discover:
      root: examples
      dirs: [language/gpt/titans, "tutorial/new_api/cifar_*"]
      script: test_ci.sh

# Remove a line once that example has a test.
overrides:
  examples/community/fp8: &absent {skip: it has no test_ci.sh}
  examples/language/commons: *absent
  examples/tutorial/fastfold: *absent
  examples/community/roberta: &empty {skip: its test_ci.sh is empty}
  examples/inference/benchmark_ops: *empty
  examples/language/deepseek: *empty
  examples/language/llama: *empty
  examples/language/mixtral: *empty
  examples/images/dreambooth: &echoes {skip: its test_ci.sh only echoes}
  examples/inference/client: *echoes
  examples/inference/llama: *echoes
  examples/inference/stable_diffusion: *echoes
  examples/tutorial/auto_parallel: *echoes
  examples/tutorial/hybrid_parallel: *echoes
  examples/tutorial/large_batch_optimizer: *echoes
  examples/tutorial/opt: *echoes
  examples/tutorial/sequence_parallel: *echoes
  examples/images/resnet: &installs {skip: its test_ci.sh only installs}
  examples/language/grok-1: *installs
  # These two go on after a failed launch.
  examples/language/gpt: &lax {forbid: "Traceback \\(most recent call last\\)"}
  examples/language/palm: *lax

notify:
  - {lark: LARK_WEBHOOK_URL}

ci:
  x-common: &common
    install: pip install ./tools/matrixkit      # yours
  weekly: {<<: *common, schedule: "0 16 * * 6"}
  pull: {<<: *common, pull_request: true}
