# For an Airflow pipeline in GoogleCloudPlatform/ml-auto-solutions at commit a4d572da (March 2025),
# which was retired in July 2026. It tested apple/axlearn at its head, and at commit 35a189c1.
#
# Its four jobs are four cells. The config can be in any repository. It needs a runner with Google
# Cloud credentials; see docs/tpu-vm.md.
# - tpu_vm makes the queued resource, its SSH key and its ttl label, and runs setup and run on every
#   worker. The VM is deleted as soon as its last cell ends. The two v6e-8 cells share one.
# - Every run has new VMs, so it installs JAX's head anew. The record keeps the version.
#
# Problems of the pipeline that this avoids:
# - Clean-up was its last task, so a failed test left a green run. Deletion never changes a verdict.
# - No capacity counted as a failed test. Here it is an error with the cause capacity, and exits 3.
# - Its clean-up job missed most zones. 'matrixkit clean' visits every project and zone named here.
# - Its quarantine entries never expired. Here, quarantine needs a date.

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
