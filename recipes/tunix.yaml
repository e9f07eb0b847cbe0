# For google/tunix at commit 84706d04 (2026-04-29). Later commits have other scripts.
#
# Each of the nightly workflow's 24 commands is a cell. Four more, for sglang, are commented out
# there and skipped here. To run them, give that axis value a setup that installs its JAX: it gets
# its own snapshot.
# - Each cell leases all 8 devices. The GRPO script splits them, by --cluster-setup.
# - preflight runs before every cell, and its failure is the machine's. The Hub cache is always
#   mounted.
#
# Problems of the workflow that this avoids:
# - A failing RL script left its step green, and nine commands shared one result. Here each is a
#   cell, with its own status, log and history.
# - Its folders were misspelt for five months, and an empty folder passed. Both are config errors
#   here.
# - 14 of 15 scripts ignore their arguments. 'matrixkit check' names them (unread-args); add "$@" to
#   each.
# - The image behind the tag changes. Until 'matrixkit lock' pins it, check reports it
#   (floating-image).
# - It had no time limit.

defaults:
  runtime: v5e
  runner: linux-x86-ct5lp-224-8tpu              # yours
  timeout: 1h
  silence_timeout: 20m

runtimes:
  v5e:
    image: vllm/vllm-tpu:nightly                # matrixkit.lock holds it to a digest
    workspace: /matrixkit/workspace
    accelerator: tpu:v5e
    devices: 8
    privileged: true
    env: {JAX_PLATFORMS: "tpu,cpu", CLOUD_TPU_ACCELERATOR: v5e-8}
    secrets: HF_TOKEN
    setup: pip install -e ".[prod,test]"
    preflight: python -c "import jax; assert len(jax.devices('tpu')) == 8"

x-topologies: &topologies
  colocated:                                    # all share the 8 devices
  2-way:                                        # rollout 0-3; trainer and reference 4-7
    args: --cluster-setup=disaggregated-2-way
  3-way:                                        # rollout 0-1; reference 2-3; trainer 4-7
    args: --cluster-setup=disaggregated-3-way

suites:
  math-eval:
    run: python examples/deepscaler/math_eval_nb.py
  grpo:
    run: |
      mkdir -p /tmp/grpo/rl/grpo/data
      python scripts/grpo_demo_llama3_qwen2.py "$@"
    args: [--root-dir=/tmp/grpo, --num-batches=20]
    matrix:
      - engine:
          vanilla:
          vllm: {args: --rollout-engine=vllm}
          vllm-server: {args: [--rollout-engine=vllm, --rollout-server-mode=True]}
          sglang: {args: --rollout-engine=sglang_jax, skip: needs another version of JAX}
        topology: *topologies
        exclude: {engine: vllm-server, topology: colocated}
      - engine:
          sglang-lora: {args: --rollout-engine=sglang_jax, skip: needs another JAX and its LoRA flags}
  sft:
    discover: {root: examples/sft/mtnt, files: "*.sh"}
    args: [--training_config.max_steps, 5]
  rl:
    discover: {root: examples/rl/grpo/gsm8k, files: "**/*.sh", exclude: verl_compatible/}
    args: [--rl_training_config.max_steps, 5]

ci:
  nightly:
    schedule: "0 10 * * *"                      # yours
    timeout: 23h
    install: pip install ./tools/matrixkit      # yours
