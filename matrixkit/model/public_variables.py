"""The environment variables that users may rely on. The reference lists them."""

SET_IN_CELLS = {
    "MATRIX_<AXIS>": "The value of each matrix axis. The name is in upper case, with `_` for `-`.",
    "MATRIXKIT_CELL": "The cell's id.",
    "MATRIXKIT_WORKSPACE": "The root of the cell's copy of the source.",
    "MATRIXKIT_PATH": "The path that `discover` found, from that root.",
    "MATRIXKIT_DEVICES": "The number of devices of each worker, also with `accelerator: none`.",
    "MATRIXKIT_ATTEMPT": "1, then 2 for the first retry, and so on.",
    "MATRIXKIT_ARTIFACTS": (
        "An empty folder. Its plain files are kept in the record, also after a failure."
    ),
    "MATRIXKIT_OUTPUT": "An empty folder. The cells that need this one get its files.",
    "MATRIXKIT_INPUTS": (
        "With `needs`: a read-only folder that has each needed cell's output, under that cell's id."
    ),
    "MATRIXKIT_CACHE_<NAME>": "The path of each of the cell's `caches`.",
    "MATRIXKIT_WORKER": "With `nodes`, and on a TPU VM: the worker's number, from 0.",
    "MATRIXKIT_WORKERS": "The number of those workers.",
    "MATRIXKIT_PYTEST_SESSION": "Set inside a pytest session whose results are collected.",
    "HF_HUB_CACHE": (
        "The Hub cache. An engine that cannot see this machine's files uses its own volume, "
        "`matrixkit-hub`."
    ),
    "HF_DATASETS_CACHE": (
        "Where `datasets` keeps prepared data. The folder is part of the snapshot. To share it "
        "between runs, add `~/.cache/huggingface/datasets` to `caches`. Offline, `load_dataset` "
        "then takes the revision that was prepared last."
    ),
    "PYTHONUNBUFFERED": "`1`, so that output is live.",
    "PYTHONFAULTHANDLER": "`1`, so that a crash or a hang shows its stacks.",
    "MASTER_ADDR": "With `nodes`, and on a TPU slice: the address of worker 0.",
    "MASTER_PORT": (
        "A free port, for a cell that has `nodes`, shares a network or runs under Slurm. For "
        'DeepSpeed, pass `--master_port "$MASTER_PORT"`.'
    ),
    "PET_MASTER_PORT": "The same port, which `torchrun` reads.",
    "PET_MASTER_ADDR": "`MASTER_ADDR`, for `torchrun`.",
    "PET_NNODES": "`MATRIXKIT_WORKERS`, for `torchrun`. It is set where `MASTER_ADDR` is.",
    "PET_NODE_RANK": "`MATRIXKIT_WORKER`, in the same way.",
    "CUDA_VISIBLE_DEVICES": (
        "On the host and under WSL2: the leased GPUs, or empty. `env` cannot replace it."
    ),
    "CUDA_DEVICE_ORDER": "`PCI_BUS_ID`, beside `CUDA_VISIBLE_DEVICES`.",
    "NVIDIA_VISIBLE_DEVICES": "`void`, in a container that leased no GPU.",
    "JAX_PLATFORMS": "`tpu,cpu` in a TPU cell, and `cpu` in other cells on a TPU machine.",
    "PJRT_DEVICE": "`TPU` or `CPU`, in the same way.",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": (
        "For part of a TPU host: `1,1,1`, `1,2,1` or `2,2,1`. Some hosts need `1,4,1` for four "
        "chips, which you can set under `env`."
    ),
    "TPU_VISIBLE_CHIPS": "For part of a TPU host: the leased chips. `env` cannot replace it.",
    "TPU_PROCESS_BOUNDS": "For part of a TPU host: `1,1,1`. `env` cannot replace it.",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "For part of a TPU host: `1`. `env` cannot replace it.",
}

READ_BY_MATRIXKIT = {
    "CI": (
        "If it is set, missing hardware is an error, and only the first of a list of runtimes "
        "counts."
    ),
    "MATRIXKIT_LOCK_DIR": (
        "The folder of leases. By default it is `/tmp/matrixkit-locks`, or "
        "`%ProgramData%\\matrixkit-locks` on Windows. Every user must be able to write there. "
        "While a lease file cannot be read, it blocks all devices, and the message names it."
    ),
    "DOCKER_BUILDKIT": "With `0`, `build` uses Docker's legacy builder.",
    "DOCKER_HOST": "The container engine. It may be remote.",
    "CUDA_VISIBLE_DEVICES": (
        "The GPUs that matrixkit may lease, as UUIDs or as the indices of `nvidia-smi`."
    ),
    "HF_HUB_CACHE": "Where the Hub cache is. Without it, `HF_HOME` decides.",
    "HF_TOKEN": "Passed to every cell, and masked. Containers do not see a saved login.",
    "KUBECONFIG": "The kubeconfig for `kubernetes`. By default, `~/.kube/config`.",
    "BUILDKITE_API_TOKEN": "Lets `ci plan --format buildkite` find the last run's results.",
    "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": (
        "Another address for the Cloud TPU API. An `http://` address gets no credentials."
    ),
}
