# For vllm-project/vllm at commit 425c4eaf (2026-07-17). Save vllm_jobs.py beside it.
#
# Their generator (vllm-project/ci-infra at fdef844b) makes 309 Buildkite jobs from
# .buildkite/ci_config.yaml, with the AMD mirrors and the parallel parts. Here there are 300 cells,
# on the same queues. The other nine jobs build images: keep them, before the step that runs
# 'matrixkit ci plan'. The separate pipelines of ci_config_intel.yaml and ci_config_rocm.yaml are
# not covered.
#
# Differences:
# - The compiled kernels come from the image of BUILDKITE_COMMIT, so repro and blame cannot vary
#   them.
# - 65 jobs use a MIG slice of an H200. matrixkit leases no slice to a container, so their queues
#   need whole GPUs.
# - 22 jobs run outside the image, most through a script that starts its own containers. They are
#   host cells. matrixkit does not collect the tests in those containers, or remove them.
# - 73 jobs may fail in their CI. They have the tag soft_fail. Pull requests leave them out, and
#   at night their failures count.
# - A change to any job file selects every cell.
# - 'matrixkit check' finds 26 paths under source_file_dependencies that match no file.

include:
  - run: python vllm_jobs.py
    inputs: ".buildkite/**/*.yaml"

accelerators:
  rocm:
    ids: [128, 136, 144, 152, 160, 168, 176, 184]           # yours: see /dev/dri
    files: [/dev/kfd, "/dev/dri/renderD{id}"]

defaults:
  timeout: 3h                                   # for steps that have no limit

x-container: &container
  workspace: /vllm-workspace
  env: {VLLM_USAGE_SOURCE: ci-test, NCCL_CUMEM_HOST_ENABLE: 0}
  setup:
    # The checkout has no compiled kernels, so it must not hide the installed package.
    - mkdir -p src && mv vllm src/
    # Then put its Python files over that package's, so that an edit is tested.
    - |
      installed=$(python3 -c "import importlib.util as u; print(u.find_spec('vllm').origin)")
      cp -R src/vllm/. "$(dirname "$installed")"

runtimes:                                       # yours: the images
  cuda:
    <<: *container
    image: &image public.ecr.aws/q9t5s3a7/vllm-ci-test-repo:${{ env.BUILDKITE_COMMIT }}
    accelerator: gpu
  cuda-arm64:
    <<: *container
    image: public.ecr.aws/q9t5s3a7/vllm-ci-test-repo:${{ env.BUILDKITE_COMMIT }}-arm64
    accelerator: gpu
  cpu:
    <<: *container
    image: public.ecr.aws/q9t5s3a7/vllm-ci-test-repo:${{ env.BUILDKITE_COMMIT }}-cpu
  rocm:
    <<: *container
    image: rocm/vllm-ci:${{ env.BUILDKITE_COMMIT }}
    accelerator: rocm
  host:
    host: true
    exclusive: docker                           # their scripts use fixed names and ports
    env: {IMAGE_TAG: *image}
    pass_env: [BUILDKITE_COMMIT, BUILDKITE_AGENT_NAME]

overrides:
  distributed/2-node-test-4-gpus: {accelerator: gpu, devices: 4}

ci:
  x-common: &common
    install: pip install ./tools/matrixkit      # yours
    report_runner: small_cpu_queue_premerge
    shards: 12
  pull: {<<: *common, pull_request: true, tag: not optional and not soft_fail}
  nightly: {<<: *common, schedule: "0 6 * * *"}             # yours
