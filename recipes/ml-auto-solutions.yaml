# For GoogleCloudPlatform/ml-auto-solutions at commit 7eda193b (2026-08-21): the tests that its
# scheduled Airflow pipelines run on Kubernetes, through XPK. The config can be in any repository,
# as the code under test comes in the images. It needs a runner that can reach the clusters.
#
# 27 scheduled pipelines have 186 such tests. Here there are 171 cells, and nothing adds a new test
# by itself. The other 15 are under dags/orbax, where Airflow stops nodes and searches Cloud
# Logging. Of the cells, 150 run. 21 are skipped, as they join several TPU slices, and nodes gives
# the hosts of only one. Pipelines that have no schedule or another launcher are not covered.
#
# Differences:
# - A test waits only for the test whose files it reads. Their other chains are about capacity,
#   which Kueue handles, or stop larger sizes after a failure.
# - Results go to the run's record, not to BigQuery. Their quarantine list is in Airflow, not here.
# - All start together each day, but for convergence. Their two v5p-8 clusters are one runtime.
# - XPK adds network sidecars to GPU pods, and one pipeline resizes a node pool. Neither is here.
# - They take each image by the day's date. A scheduled run here pulls latest, so do not lock it.

registry: us-docker.pkg.dev/my-project/snapshots            # yours

defaults:
  kubernetes: {namespace: default, queue: multislice-queue, service_account: tests}    # yours
  image: gcr.io/tpu-prod-env-multipod/maxtext_jax_stable:latest
  workspace: /matrixkit/workspace               # MaxText's images have their code in /deps
  secrets: HF_TOKEN
  env:
    RUN: run-${{ env.GITHUB_RUN_ID }}           # a name that is new in each run
    OUT: gs://my-bucket/${{ env.GITHUB_RUN_ID }}            # yours
    DATA: gs://my-datasets                      # yours

x-tpu: &tpu {accelerator: tpu, devices: 4}      # the chips of one host
x-labels:
  - &kind cloud.google.com/gke-tpu-accelerator
  - &shape cloud.google.com/gke-tpu-topology

runtimes:                                       # yours: the contexts
  v4-8:
    <<: *tpu
    kubernetes: {context: v4-8, node_selector: {*kind : tpu-v4-podslice, *shape : 2x2x1}}
  v4-16:
    <<: *tpu
    nodes: 2
    kubernetes: {context: v4-16, node_selector: {*kind : tpu-v4-podslice, *shape : 2x2x2}}
  v5p-8:
    <<: *tpu
    kubernetes: {context: v5p-8, node_selector: {*kind : tpu-v5p-slice, *shape : 2x2x1}}
  v5p-128:
    <<: *tpu
    nodes: 16
    kubernetes: {context: v5p-128, node_selector: {*kind : tpu-v5p-slice, *shape : 4x4x4}}
  v5e-256:
    <<: *tpu
    nodes: 64
    kubernetes: {context: v5e-256, node_selector: {*kind : tpu-v5-lite-podslice, *shape : 16x16}}
  v6e-8:
    <<: *tpu
    nodes: 2
    kubernetes: {context: v6e-8, node_selector: {*kind : tpu-v6e-slice, *shape : 2x4}}
  v6e-256:
    <<: *tpu
    nodes: 64
    kubernetes: {context: v6e-256, node_selector: {*kind : tpu-v6e-slice, *shape : 16x16}}
  a3: &gpu
    image: gcr.io/tpu-prod-env-multipod/maxtext_gpu_jax_stable:latest
    accelerator: gpu
    devices: 8
    timeout: 5h
    kubernetes: {context: a3}
  a3-mega: {<<: *gpu, kubernetes: {context: a3-mega}}
  n2: {kubernetes: {context: n2-standard-64}}
  m1: {kubernetes: {context: m1-megamem-96}}

x-jax: &jax
  stable:
  nightly: {image: &nightly "gcr.io/tpu-prod-env-multipod/maxtext_jax_nightly:latest"}
x-multislice: &multislice {skip: it needs several TPU slices}
x-slices: &slices {1: null, 2: *multislice, 4: *multislice, 8: *multislice}
x-end-to-end: &end-to-end |
  cd /deps
  export BASE_OUTPUT_PATH="$OUT/$MATRIX_MODEL/$MATRIX_JAX/"
  for script in $SCRIPTS; do bash "tests/end_to_end/tpu/$script.sh"; done

suites:
  microbenchmarks:
    image: gcr.io/tpu-prod-env-one-vm/microbenchmarks_runner:latest
    runtime: ${{ matrix.tpu }}
    timeout: 2h
    run: |
      cd /app/accelerator-microbenchmarks
      python3 src/run_benchmark.py --config="configs/xlml_$CONFIG.yaml"
    teardown: cp -R /tmp/microbenchmarks/outputs "$MATRIXKIT_ARTIFACTS"
    matrix:
      tpu:
        v5e-256: {env: {CONFIG: v5litepod_256}}
        v6e-256: {env: {CONFIG: v6e_256}}
  jax-initialize:
    runtime: ${{ matrix.tpu }}
    run: [cd /deps, bash tests/end_to_end/test_jdi.sh]
    matrix: {jax: *jax, tpu: [v4-8, v5p-8], slices: {1: null, 2: *multislice}}
  checkpoints/save:
    runtime: v5p-8
    run: |
      cd /deps
      bash tests/end_to_end/test_checkpointing.sh \
        "$RUN" "$OUT/$MATRIXKIT_CELL" "$DATA" tfds autoselected "$ASYNC"
    matrix:
      jax: *jax
      mode: {sync: {env: {ASYNC: "False"}}, async: {env: {ASYNC: "True"}}}
  checkpoints/reshard:
    <<: *multislice
    run: [cd /deps, bash tests/end_to_end/tpu/test_checkpoint_resharding.sh "$RUN" "$OUT" "$DATA"]
    matrix: {jax: *jax}
  checkpoints/multi-tier:
    <<: *multislice
    run: [cd /deps, bash tests/end_to_end/test_multi_tier_checkpointing.sh "$RUN" "$OUT" "$DATA"]
  compile/tpu:
    runtime: v4-8
    run: |
      cd /deps
      for target in $TARGETS; do
        for slices in 1 2; do
          bash "src/maxtext/configs/tpu/$MATRIX_TPU/${target%:*}.sh" "$@" \
            M_COMPILE_TOPOLOGY="$MATRIX_TPU-${target#*:}" M_COMPILE_TOPOLOGY_NUM_SLICES="$slices"
        done
      done
    args: &compile-only [EXECUTABLE=train_compile, DATASET_PATH=unused, OUTPUT_PATH=unused]
    matrix:
      jax: *jax
      tpu:                                      # each target is a model and a number of cores
        v4: {env: {TARGETS: "22b:128 52b:384"}}
        v5e: {env: {TARGETS: "16b:256 32b:256 64b:256 128b:256"}}
        v5p:
          env:
            TARGETS: 32b:128 64b:128 128b:256 128b:512 256b:1024 512b:1024 1024b:2048 1024b:4096
  compile/gpu:
    runtime: a3-mega
    run: [cd /deps, bash src/maxtext/configs/gpu/a3/llama_2_7b/8vm.sh "$@"]
    args: [EXECUTABLE=train_compile, M_COMPILE_TOPOLOGY=a3, M_COMPILE_TOPOLOGY_NUM_SLICES=8]
  hybridsim/compile:
    image: *nightly
    runtime: v4-8
    timeout: 4h
    env: {XLA_FLAGS: --xla_dump_to=/tmp/xla_dump --xla_dump_large_constants}
    run: |
      cd /deps
      bash "src/maxtext/configs/tpu/$TPU/$MATRIX_MODEL.sh" "$@" \
        M_COMPILE_TOPOLOGY="$TPU-$SIZE" M_COMPILE_TOPOLOGY_NUM_SLICES="$MATRIX_SLICES"
      gcloud storage cp --recursive /tmp/xla_dump "$OUT/hybridsim/$MATRIX_MODEL-$MATRIX_SLICES/"
    args: *compile-only
    matrix:
      model:
        22b: {env: {TPU: v4, SIZE: 128}}
        52b: {env: {TPU: v4, SIZE: 384}}
        16b: &for-v5e {env: {TPU: v5e, SIZE: 256}}
        32b: *for-v5e
        64b: *for-v5e
        128b: *for-v5e
      slices: [1, 2, 4, 8]
  hybridsim/simulate:
    image: us-docker.pkg.dev/cloud-tpu-v2-images-dev/hybridsim/cloud_hybridsim_gcloud_python:latest
    needs: hybridsim/compile/${{ matrix.model }}/${{ matrix.slices }}
    timeout: 4h
    run: |
      folder="$OUT/hybridsim/$MATRIX_MODEL-$MATRIX_SLICES"
      gcloud storage cp gs://cloud-hybridsim-prod/run_hybridsim.sh .
      bash run_hybridsim.sh CHIP_CONFIG="$CHIPS" "MODULE_NAME_PATTERN=jit_train_step*" \
        GCS_XLA_DUMP_PATH="$folder/xla_dump" GCS_OUTPUT_PATH="$folder/estimated_cost_ns.jsonl"
    matrix:
      model:
        22b: &on-v4 {runtime: v4-8, env: {CHIPS: megacore}}
        52b: *on-v4
        16b: &on-v5e {runtime: v5e-256, env: {CHIPS: default}}
        32b: *on-v5e
        64b: *on-v5e
        128b: *on-v5e
      slices: [1, 2, 4, 8]
  convergence:
    tags: convergence
    runtime: v6e-256
    timeout: 5h
    run: |
      cd /deps
      bash tests/end_to_end/tpu/test_convergence_1b_params.sh \
        OUTPUT_PATH="$OUT/$MATRIXKIT_CELL" DATASET_PATH="$DATA" "$@"
    args: [LOSS_THRESHOLD=2.7, STEPS=10200, EVAL_INTERVAL=5000, PER_DEVICE_BATCH_SIZE=2.0]
    matrix:
      variant:
        bf16:
        int8: {env: {M_QUANTIZATION: int8}}
        subset-hosts: {env: {M_EXPANSION_FACTOR_REAL_DATA: 2}}
        grain: {args: DATASET_TYPE=grain, timeout: 6h}
        hf: {args: DATASET_TYPE=hf}
  models/dense:
    runtime: v5p-8
    run: *end-to-end
    matrix:
      model:
        llama2-7b: {env: {SCRIPTS: llama2/7b/test_llama2_7b}}
        mistral-7b: {env: {SCRIPTS: mistral/7b/test_mistral-7b}}
        gemma-2b: {env: {SCRIPTS: gemma/2b/test_gemma}}
        gemma2-2b: {env: {SCRIPTS: gemma2/2b/test_gemma2_to_mt gemma2/2b/test_gemma2_to_hf}}
        qwen3-4b: {env: {SCRIPTS: qwen3/4b/test_qwen3_to_mt qwen3/4b/test_qwen3_to_hf}}
        gpt3: {env: {SCRIPTS: test_gpt3}}
      jax: *jax
  models/moe:
    runtime: v5p-128
    timeout: 3h
    run: *end-to-end
    matrix:
      model:
        deepseek4-284b: {env: {SCRIPTS: deepseek/v4-284b/2_test_deepseek}}
        deepseek32-671b: {env: {SCRIPTS: deepseek/v3.2-671b/2_test_deepseek}}
        deepseek3-671b: {env: {SCRIPTS: deepseek/v3-671b/2_test_deepseek}}
        deepseek3-671b-mtp: {env: {SCRIPTS: deepseek/v3-671b/2_test_deepseek_mtp}}
        deepseek2-16b: {runtime: v5p-8, env: {SCRIPTS: deepseek/v2-16b/test_deepseek}}
        gpt-oss-20b: {runtime: v5p-8, env: {SCRIPTS: gpt_oss/20b/test_gpt_oss}}
      jax: *jax
  models/convert:                               # on CPUs, into the bucket
    run: *end-to-end
    matrix:
      model:
        llama2-70b: {runtime: m1, timeout: 6h, env: {SCRIPTS: llama2/70b/1_test_llama2_70b}}
        gemma-7b: {runtime: n2, env: {SCRIPTS: gemma/7b/1_test_gemma}}
        mixtral-8x7b: {runtime: m1, timeout: 4h, env: {SCRIPTS: mixtral/8x7b/1_test_mixtral}}
        llama4: {runtime: m1, timeout: 4h, env: {SCRIPTS: llama4/1_test_llama4}}
      jax: *jax
  models/converted:
    needs: models/convert/${{ matrix.model }}/${{ matrix.jax }}
    run: *end-to-end
    matrix:
      model:
        llama2-70b: {runtime: v5p-128, env: {SCRIPTS: llama2/70b/2_test_llama2_70b}}
        gemma-7b: {runtime: v5p-8, env: {SCRIPTS: gemma/7b/2_test_gemma}}
        mixtral-8x7b: {runtime: v6e-256, timeout: 90m, env: {SCRIPTS: mixtral/8x7b/2_test_mixtral}}
        llama4: {runtime: v6e-256, timeout: 90m, env: {SCRIPTS: llama4/2_test_llama4}}
      jax: *jax
  gpu/short:
    runtime: ${{ matrix.gpu }}
    env: &less-memory {XLA_PYTHON_CLIENT_MEM_FRACTION: 0.65, TF_FORCE_GPU_ALLOW_GROWTH: "true"}
    run: |
      cd /deps
      python3 -m "${MODULE:-maxtext.trainers.pre_train.train}" src/maxtext/configs/base.yml \
        run_name="$RUN" base_output_directory="$OUT/$MATRIXKIT_CELL" dataset_path="$DATA" "$@"
    args: [steps=2, enable_checkpointing=false, attention=dot_product]
    matrix:
      test:
        train:
        synthetic: {args: dataset_type=synthetic}
        flash: {args: attention=cudnn_flash_te}
        quarter-batch: {args: [per_device_batch_size=0.25, ici_tensor_parallelism=4]}
        int8: {args: quantization=int8}
        fp8: {args: quantization=fp8}
        decode:
          env: {MODULE: MaxText.decode}
          args: [max_target_length=128, per_device_batch_size=1]
        decode-quarter-batch:
          env: {MODULE: MaxText.decode}
          args: [max_target_length=128, per_device_batch_size=0.25, ici_tensor_parallelism=4]
      gpu: [a3, a3-mega]
  gpu/parameters-only:
    runtime: ${{ matrix.gpu }}
    env: *less-memory
    run: |
      cd /deps
      bash tests/end_to_end/test_generate_param_only_checkpoint.sh \
        -r "$RUN" -o "$OUT/$MATRIXKIT_CELL" -d "$DATA" -i 4 -a dot_product "$@"
    matrix:
      weights: {plain: null, int8: {args: [-q, int8]}}
      gpu: [a3, a3-mega]
  gpu/checkpoints:
    runtime: ${{ matrix.gpu }}
    env: *less-memory
    run: [cd /deps, bash "tests/end_to_end/$SCRIPT.sh" "$RUN" "$OUT/$MATRIXKIT_CELL" "$DATA" "$@"]
    matrix:
      test:
        determinism: {env: {SCRIPT: test_checkpointing}, args: [c4-array_record, dot_product]}
        compatibility: {env: {SCRIPT: test_checkpoint_compatibility}, args: dot_product}
      gpu: [a3, a3-mega]
  gpu/llama2-7b:
    runtime: ${{ matrix.gpu }}
    run: [cd /deps, bash "src/maxtext/configs/gpu/a3/$SCRIPT.sh"]
    matrix:
      test:
        end-to-end: {env: {SCRIPT: test_llama2_7b}}
        1-node: {env: {SCRIPT: llama_2_7b/1vm}}
        2-nodes:
          nodes: 2
          run: |
            cd /deps
            export JAX_COORDINATOR_IP=$MASTER_ADDR JAX_COORDINATOR_PORT=$MASTER_PORT
            export NNODES=$MATRIXKIT_WORKERS NODE_RANK=$MATRIXKIT_WORKER
            bash src/maxtext/configs/gpu/a3/llama_2_7b/2vm.sh
      gpu: [a3, a3-mega]
  profiling:
    runtime: v4-8
    run: |
      cd /deps
      python3 -m maxtext.trainers.pre_train.train src/maxtext/configs/base.yml profiler=xplane \
        steps=20 run_name="$RUN" base_output_directory="$OUT/$MATRIXKIT_CELL" dataset_path="$DATA"
      gcloud storage cp --recursive "$OUT/$MATRIXKIT_CELL/$RUN/tensorboard" "$MATRIXKIT_ARTIFACTS"
    matrix: {jax: *jax}
  sft:
    runtime: v5p-8
    packages: transformers==4.57.3
    env:
      PRE_TRAINED_MODEL: llama2-7b
      PRE_TRAINED_MODEL_TOKENIZER: meta-llama/Llama-2-7b-chat-hf
      PRE_TRAINED_MODEL_CKPT_PATH: gs://my-checkpoints/llama2-7b-chat/scanned/0/items    # yours
      STEPS: 1000
      PROMPT: Name three rivers in Europe.
    run: |
      cd /deps
      BASE_OUTPUT_DIRECTORY="$OUT/$MATRIXKIT_CELL" bash tests/end_to_end/tpu/test_sft_trainer.sh
    matrix: {jax: *jax}
  scaling:
    image: *nightly
    runtime: ${{ matrix.tpu }}
    env: {JAX_PLATFORM_NAME: TPU, ENABLE_PJRT_COMPATIBILITY: "true"}
    run: |
      cd /deps
      bash src/dependencies/scripts/preflight.sh PLATFORM=GKE
      python3 -m maxtext.trainers.pre_train.train src/maxtext/configs/base.yml \
        model_name="$MATRIX_MODEL" run_name="$RUN" base_output_directory="$OUT/$MATRIXKIT_CELL" "$@"
    args: [steps=50, dataset_type=synthetic, per_device_batch_size=12, reuse_example_batch=1,
           enable_checkpointing=false, profiler=xplane, skip_first_n_steps_for_profiler=10,
           profiler_steps=10, upload_all_profiler_results=true, gcs_metrics=true]
    matrix:
      - {model: gpt3-6b, tpu: [v4-8, v5p-8], slices: *slices}
      - {model: llama3-8b, tpu: [v5p-8, v6e-8], slices: *slices}
  pytorch:
    image: us-central1-docker.pkg.dev/tpu-pytorch-releases/docker/xla:nightly_3.10_tpuvm
    repo: https://github.com/pytorch/xla
    setup: {run: apt-get update && apt-get install -y libopenblas-dev, inputs: []}
    run: python test/spmd/test_sharding_strategies.py --dcn_data_parallelism 1
    matrix:
      test:
        sharding-v4-8: {runtime: v4-8, args: [--ici_fsdp_parallelism, 4]}
        sharding-v4-16: {runtime: v4-16, args: [--ici_fsdp_parallelism, 8]}
        sharding-2-slices: *multislice
        checkpoint-2-slices: *multislice

ci:
  x-common: &common
    install: pip install "./tools/matrixkit[kubernetes]"    # yours
    runner: [self-hosted, google-cloud]         # yours: one with the clusters' kubeconfig
    timeout: 23h
  daily: {<<: *common, schedule: "0 1 * * *", tag: not convergence}
  convergence: {<<: *common, schedule: "30 9 * * 2,4,6", tag: convergence}
