# For NVIDIA/Megatron-LM at commit d98e8a64 (2026-08-22). Save megatron_jobs.py and
# megatron_golden.py beside it.
#
# Their recipe_parser gives 623 rows, which are 508 jobs, as a job has a row for each scope. Here
# scopes are tags, and there are 505 cells: three jobs only delete old results. Of the cells:
# - 402 run, each with the job's own script. 80 of them take two nodes, under Slurm.
# - 103 are skipped, because no pipeline runs them: 60 have only a scope such as mr-broken, 42 are
#   legacy unit tests, and one has a misspelt platform.
#
# Golden values: their script still compares all its metrics with their own JSON files, and
# matrixkit collects that pytest's result. 'python megatron_golden.py' also converts the loss to
# matrixkit's format, under golden/, for 136 cells. Commit those files. The cells' logs are then
# held to them within 5%, so the reason names the step and the report draws the curve. Other jobs
# resume, skip steps in the log, or have no such values. Theirs stay the originals: after you
# change one, convert again, and do not use 'matrixkit accept'.
#
# Other differences:
# - A job trains once. Some of their pipelines repeat it five times, or shorten it to four steps.
# - Their launcher retries on 30 messages, a wrong loss among them. matrixkit retries only faults
#   of the machine.
# - Two performance jobs may fail in their CI. Here they count, unless you add a quarantine.

include:
  - run: python megatron_jobs.py
    inputs: [tests/test_utils/recipes]

defaults:
  image: megatron-ci:dev                        # yours: built from docker/Dockerfile.ci.dev
  workspace: /opt/megatron-lm                   # their scripts name this folder
  mounts:
    - /data/megatron:/mnt/artifacts             # yours: data sets and checkpoints

runtimes:
  dgx_a100: {accelerator: gpu:A100, runner: dgx-a100}       # yours: the runners
  dgx_h100: {accelerator: gpu:H100, runner: dgx-h100}
  dgx_gb200: {accelerator: gpu:GB200, runner: dgx-gb200}
  dgx_gb200_cluster:
    accelerator: gpu:GB200
    runner: slurm-login                         # yours
    slurm: {partition: gb200}                   # yours
    mounts:                                     # yours: folders that all nodes share
      - /lustre/megatron-ci:/mnt/shared
      - /lustre/megatron-ci:/lustre/fsw/coreai_dlalgo_mcore/mcore_ci

overrides:
  "*/lts/*":
    image: megatron-ci:lts                      # yours: built from docker/Dockerfile.ci.lts

ci:
  x-common: &common
    install: pip install ./tools/matrixkit      # yours
    shards: 16
  pull: {<<: *common, pull_request: true, tag: unit-tests or mr-github-slim}
  main: {<<: *common, push: main, tag: unit-tests or mr or mr-github}
  nightly: {<<: *common, schedule: "0 0 * * *", tag: nightly}         # yours: the times
  weekly: {<<: *common, schedule: "0 0 * * 6", tag: weekly}
