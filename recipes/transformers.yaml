# For huggingface/transformers at commit 65935e09 (2026-02-23), and its daily workflow
# self-scheduled-caller.yml. The pull request jobs on CircleCI, and the AMD and Gaudi workflows, are
# not covered.
#
# That workflow has 938 test jobs: 886 for the 443 folders that split_model_tests.py lists, 42 for
# quantization, and 10 others. Here there are 932 cells, because it runs the folders trainer, fsdp
# and pipelines twice on each machine. Two cells are skipped: tests/fixtures holds no test.
#
# matrixkit collects each test's result, and marks it as new or still failing in the reports and
# in the message. That replaces their report scripts. 'matrixkit blame' replaces their search for
# the bad commit, but it reruns the whole cell, not one test.
#
# Other differences:
# - Their jobs name groups of runners. matrixkit names labels, so give the runners these labels.
# - In CI, a cell whose tests were all skipped fails, as it held GPUs for nothing. Add a skip for
#   each such folder, or set collect_tests to false there.
# - There is one Slack message, not one for each kind of job.

defaults:
  image: huggingface/transformers-all-latest-gpu            # matrixkit.lock holds it to a digest
  workspace: /matrixkit/workspace
  accelerator: gpu
  workdir: .
  timeout: 6h                                   # GitHub's default, as they set none
  secrets: HF_TOKEN
  env: {RUN_SLOW: "yes", TRANSFORMERS_IS_CI: "yes", OMP_NUM_THREADS: 8, MKL_NUM_THREADS: 8}
  setup:
    - python3 -m pip uninstall -y transformers
    - python3 -m pip install -e .
  run: python3 -m pytest "$MATRIXKIT_PATH"

x-machines: &machines
  single-gpu: &single {devices: 1, runner: aws-g5-4xlarge-cache}      # yours: the runners
  multi-gpu: {devices: 2, runner: aws-g5-12xlarge-cache}

suites:
  models:
    discover: {root: tests/models, dirs: "*"}
    matrix: {machine: *machines}
  common:
    discover: {root: tests, dirs: "*", exclude: /models/}
    matrix: {machine: *machines}
  quantization:
    image: huggingface/transformers-quantization-latest-gpu
    discover: {root: tests/quantization, dirs: "*"}
    matrix: {machine: *machines}
  deepspeed:
    image: huggingface/transformers-pytorch-deepspeed-latest-gpu
    setup:
      - python3 -m pip uninstall -y deepspeed
      - run: python3 -m pip install --no-build-isolation --no-cache-dir deepspeed
        env: {DS_BUILD_CPU_ADAM: 1, DS_BUILD_FUSED_ADAM: 1, DS_DISABLE_NINJA: 1}
        devices: 1                              # its kernels are built for the GPU that it sees
    run: python3 -m pytest tests/deepspeed tests/extended
    matrix: {machine: *machines}
  examples:
    <<: *single
    setup: python3 -m pip install -r examples/pytorch/_tests_requirements.txt
    run: python3 -m pytest examples/pytorch
  kernels:
    <<: *single
    setup:
      - python3 -m pip install -e ".[testing]"
      - python3 -m pip install --upgrade kernels
    run: python3 -m pytest tests/kernels/test_kernels.py

overrides:
  common/fixtures: {skip: it holds no test}

notify:
  - {slack: SLACK_WEBHOOK_URL, when: always}

ci:
  daily:
    schedule: "17 2 * * *"
    shards: 16
    timeout: 20h
    blame: 5
    install: pip install ./tools/matrixkit      # yours
