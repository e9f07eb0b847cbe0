x-requirements: &requirements
  run: pip install -r example_checks/requirements.txt
  inputs: example_checks/requirements.txt

# With no accelerator, the examples turn `devices` into that many virtual ones.
x-on-cpu: &on-cpu
  accelerator: none
  env: {JAX_PLATFORMS: cpu}
  setup: *requirements

registry: ${{ env.SNAPSHOT_REGISTRY }} # Only `cluster` needs one.

defaults:
  timeout: 10m
  silence_timeout: 5m

runtimes:
  cuda:
    build: containers/cuda
    accelerator: gpu
    setup:
      run: pip install -r example_checks/requirements-cuda.txt
      inputs: [example_checks/requirements.txt, example_checks/requirements-cuda.txt]
    preflight: python -c "import jax; print(jax.devices('cuda'))"
  tpu:
    build: containers/tpu
    accelerator: tpu
    setup:
      run: pip install -r example_checks/requirements-tpu.txt
      inputs: [example_checks/requirements.txt, example_checks/requirements-tpu.txt]
    preflight: python -c "import jax; print(jax.devices('tpu'))"
  cpu:
    <<: *on-cpu
    build: containers/cpu
  debian: # Needs no registry: containers/make-base-image.sh makes it.
    <<: *on-cpu
    image: matrixkit-base:bookworm
  host:
    <<: *on-cpu
    host: true
  cluster:
    <<: *on-cpu
    image: matrixkit-base:bookworm
    kubernetes: true
    # The test cluster's pods have no route out, so they get a copy of the examples' one model.
    offline: true
    models:
      - repo: sentence-transformers/all-MiniLM-L6-v2
        files: [config.json, tokenizer.json, model.safetensors]

suites:
  colossal:
    runtime: [cuda, cpu, debian, host]
    discover: {root: example_checks/colossal, dirs: "*/*", script: test_ci.sh}
    devices: 4

  tunix/grpo:
    runtime: &tpu-first [tpu, cpu, debian, host]
    devices: 8
    run: python example_checks/tunix/grpo.py
    args: ["--rollout-engine=${{ matrix.engine }}"]
    metrics:
      reward: {pattern: '^reward: (\S+)', min: 0.6}
    matrix:
      engine:
        vanilla:
        cached:
        server:
        sglang: {skip: needs its own JAX version}
      topology:
        colocated:
        2-way: {args: [--cluster-setup=disaggregated-2-way]}
        3-way: {args: [--cluster-setup=disaggregated-3-way]}
      exclude:
        - {engine: server, topology: colocated}

  tunix/sft:
    runtime: *tpu-first
    discover: {root: example_checks/tunix/sft, files: "*.sh"}
    devices: 2
    args: [--max-steps, 30]
    expect: "^steps: 30$" # The script really passed its arguments on.

  finetune/convert:
    runtime: &cpu-only [cpu, debian, host]
    run: python example_checks/finetune/convert.py
  finetune/train:
    runtime: *cpu-only
    needs: finetune/convert
    run: python example_checks/finetune/train.py
    golden: example_checks/finetune/golden.json
    metrics:
      loss: {pattern: '^step (?P<step>\d+) loss: (\S+)', every: true, max: 1, tolerance: 1%}
  finetune/evaluate:
    runtime: *cpu-only
    needs: finetune/train
    run: python example_checks/finetune/evaluate.py
    metrics:
      accuracy: {pattern: '^accuracy: (\S+)', min: 0.9}

ci:
  weekly:
    schedule: "17 16 * * 6"
    runtime: cpu # Hosted runners have no accelerator.
    shards: 2
    install: pip install .
