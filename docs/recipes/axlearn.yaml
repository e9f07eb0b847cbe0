# For the pipeline in GoogleCloudPlatform/ml-auto-solutions at commit a4d572da (March 2025), which
# has since been retired. It tested apple/axlearn at its head, and at commit 35a189c1.

x-v6e: &v6e
  zone: us-east5-b                              # yours
  project: my-project                           # yours
  version: v2-alpha-tpuv6e
  wait: 1h

defaults:
  repo: https://github.com/apple/axlearn
  ref: main
  timeout: 180m
  owners: training-team                         # yours
  tags: axlearn
  setup:
    - pip install ".[core]"
    - pip install --upgrade "jax[tpu]" "jax @ git+https://github.com/jax-ml/jax"

runtimes:
  v5p-8:
    tpu_vm:
      type: v5p-8
      version: v2-alpha-tpuv5
      reserved: true
      zone: us-east5-a                          # yours
      project: my-reserved-project              # yours
      network: my-network                       # yours
      subnetwork: my-subnetwork                 # yours
      wait: 1h
  v6e-8:
    tpu_vm: {<<: *v6e, type: v6e-8}
  v6e-4:
    tpu_vm: {<<: *v6e, type: v6e-4}

suites:
  train:
    tags: training
    run: python -m axlearn.common.launch_trainer_main --trainer_dir=/tmp/trainer
    args:
      - --module=text.gpt.c4_trainer
      - --config=fuji-test-v1                   # yours
      - --data_dir=gs://axlearn-public/tensorflow_datasets
      - --jax_backend=tpu
    runtime: ${{ matrix.tpu }}
    matrix:
      tpu: [v5p-8, v6e-8]
      source:
        head:
        pinned: {ref: 0123456789abcdef0123456789abcdef01234567}    # yours
      exclude: {tpu: v5p-8, source: pinned}
  unit:
    tags: unit
    runtime: v6e-4
    image: python:3.12
    workspace: /matrixkit/workspace
    privileged: true
    network: host
    docker: {ulimits: [{name: memlock, soft: -1, hard: -1}]}
    setup: pip install pytest
    run: pytest -m "tpu or for_8_devices" --junitxml="$MATRIXKIT_ARTIFACTS/junit.xml"
    retries: 0
    infra_retries: 0

ci:
  daily:
    schedule: "0 18 * * *"                      # yours
    install: pip install "./tools/matrixkit[tpu]"    # yours
    runner: [self-hosted, google-cloud]         # yours: one with a service account
    prepare: matrixkit clean
