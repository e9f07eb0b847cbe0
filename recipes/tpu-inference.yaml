# For vllm-project/tpu-inference at commit b8692ff0 (2026-08-22). Save tpu_inference_jobs.py beside
# it. Set NIGHTLY=1 at night, and MODEL_IMPL_TYPE for the builds of flax_nnx and vllm.
#
# Their nightly test groups have 1,022 steps on two TPU generations. Here there are 552 cells: the
# other 470 steps only record or gather results, as the run's record does. Of the cells:
# - 236 run.
# - 283 are skipped as placeholders, which their CI reports as unverified.
# - 33 are skipped, because they do not run on v6e.
# The steps that build or publish images, write the support tables, or run the cases under
# .buildkite/benchmark are not covered.
#
# Their depends_on becomes 84 needs, through the steps that only record or are skipped. Connected
# cells run in one CI job on one runner. So:
# - Seven unit tests for one chip move to the large hosts, where their model's next test runs.
# - A chain keeps its host from start to end, and the coverage report runs on a TPU host.
#
# Other differences:
# - Containers are not privileged and have their own network, so cells for one chip can share a
#   host.
# - A cell gets all of its step's env. Their run_in_docker.sh passes on only the names that it
#   lists.
# - The two large unit test steps ignore pytest's exit status. Here a failed test fails the cell.
# - Ten steps start their own containers, two of them on a second host too. They are host cells.
#   matrixkit does not collect the tests in those containers, or remove them.
# - No JAX compilation cache is shared between jobs.

include:
  - run: python tpu_inference_jobs.py
    inputs: ".buildkite/**/*.yml"

defaults:
  image: tpu-inference-ci:dev                   # yours: docker/Dockerfile with IS_TEST=true
  workspace: /workspace/tpu_inference           # the image installs this folder in editable mode
  timeout: 3h                                   # for steps that have no limit
  secrets: HF_TOKEN
  pass_env: NIGHTLY
  env: {VLLM_XLA_CHECK_RECOMPILATION: 1, NUM_PRECOMPILE_WORKERS: 1}
  only_if_changed: ["!*.md", "!*.png", "!/docs/**", "!/support_matrices/**"]

runtimes:                                       # one for each queue; a v7x chip has two cores
  cpu: {accelerator: none}
  tpu_v6e_queue: {accelerator: tpu:v6e, devices: 1}
  tpu_v6e_8_queue: {accelerator: tpu:v6e, devices: all}
  tpu_v7x_2_queue: {accelerator: tpu:7x, devices: 1}
  tpu_v7x_8_queue: {accelerator: tpu:7x, devices: all}
  tpu_v7x_16_queue: {accelerator: tpu:7x, devices: all}

overrides:
  "*/jax/test_7_3":                             # joins the coverage files that it needs
    run:
      - coverage combine --keep "$MATRIXKIT_INPUTS"/*/jax/*/.coverage.part*
      - coverage report --fail-under=68
  "*/jax/test_8":
    only_if_changed:
      [/tpu_inference/kernels, /tests/kernels, /tests/conftest.py, /requirements.txt]
  "*/jax/test_9":
    only_if_changed:
      - /tpu_inference/kernels/collectives
      - /tests/kernels/collectives
      - /tests/conftest.py
      - /requirements.txt

ci:
  x-common: &common
    install: pip install ./tools/matrixkit      # yours
    report_runner: cpu
    shards: 8
  pull: {<<: *common, pull_request: true, tag: not nightly}
  nightly: {<<: *common, schedule: "0 6 * * *", timeout: 20h}         # yours
