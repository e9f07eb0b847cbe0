"""The one-word causes that a result can have. They are public, and the reference lists them."""

# A cell with one of these is `failed` or `timeout`, unless its text says otherwise.
CODE_CAUSES = {
    "test": "The script exited non-zero or a test failed, and no rule explains why.",
    "no-tests": (
        "All tests were skipped, which makes the cell `skipped`. It is `failed` if it leased "
        "devices and `CI` or `--require-hardware` is set. It is also `failed` if pytest found no "
        "test, died before its first, or exited 5 in a script of several lines."
    ),
    "junit": "A JUnit file is broken, empty or too large.",
    "timeout": "It went over `timeout`.",
    "hang": "It printed nothing for `silence_timeout`.",
    "crash": "It printed a traceback or a fatal error, and then nothing for `crash_timeout`.",
    "setup": "A set-up step or the image build did not pass.",
    "script": "Its script, `workdir` or shell is absent, or the script has Windows line endings.",
    "packages": (
        "An environment that it used had another version of one of `packages`, or lacked it, "
        "or could not be read."
    ),
    "python": (
        "It ran another version of Python than `python` names. It is an `error` if the machine "
        "does not have that Python."
    ),
    "service": "A service exited, or was never ready.",
    "expect": "It exited 0, but a pattern of `expect` did not match.",
    "forbid": "A pattern of `forbid` matched.",
    "metric": (
        "A metric is absent, not finite, out of bounds or too far from its golden values, "
        "or the golden file cannot be read."
    ),
    "memory": (
        "It ran out of memory. On the host, a kill by the kernel is recognised only on Linux."
    ),
    "gpu-memory": "It ran out of GPU or TPU memory.",
    "shared-memory": "`/dev/shm` is too small.",
    "nccl": "NCCL reported an error or a timeout.",
    "module": "Python could not find a module.",
    "needs": "A cell that it needs did not pass. This one is `cancelled` or `skipped`.",
}

# With these, matrixkit may have stopped the cell in the middle of its work.
STOPPING_CAUSES = ("crash", "forbid", "metric")

# A cell with one of these is an `error`, unless its text says otherwise.
MACHINE_CAUSES = {
    "network": (
        "A package index, git host or model store did not answer: no DNS, no connection, a broken "
        "transfer, or status 408, 429 or 5xx. The cell is retried. A misspelt host name looks the "
        "same. A missing package, a refused certificate, status 401, 403 or 404, or a silent "
        "server of the cell's own is the code's fault."
    ),
    "hub": (
        "The Hugging Face Hub did not answer, which is retried, or a repository is gated. The "
        "cell is `failed` if its script asks for a repository that does not exist, or that is not "
        "cached while offline."
    ),
    "port": (
        "A port was in use. The cell is retried. It is `failed` if it has a network of its own."
    ),
    "device": (
        "A device or its driver is absent, broken or busy. The cell is `failed` if the script "
        "used more devices than it leased, or was built for another GPU."
    ),
    "preflight": "The `preflight` script did not pass.",
    "pattern": "One of your patterns took too long, so the pass is not proven.",
    "daemon": "The container engine failed or stopped answering.",
    "pull": "The image could not be pulled.",
    "buildkit": "The Dockerfile needs BuildKit, which is absent or too old here.",
    "push": "The snapshot could not be pushed to `registry`, or it holds a secret.",
    "image": "The image lacks a basic tool, or cannot hold the workspace.",
    "mount": "A folder in `mounts` is absent.",
    "disk": "A disk is full, or cannot be written.",
    "lease": "The folder of leases, or a file in it, cannot be used.",
    "source": "A source file cannot be read, or a repository cannot be fetched.",
    "host": "The machine could not start or supervise a process.",
    "setup-outdated": "Other sources kept using a cache that a set-up step had filled.",
    "transport": "The SSH connection failed, or stayed broken.",
    "slurm": "Slurm refused or ended the job, or its node could not run it.",
    "kubernetes": (
        "The cluster refused the Job, had no node for it in time, or stopped answering. Or the "
        "`kubernetes` extra or the kubeconfig is absent."
    ),
    "capacity": "No TPU VM was granted in time, or the quota is spent.",
    "cloud": "The Cloud TPU API refused, or its client or credentials are absent.",
    "preempted": "The TPU VM, Slurm job or pod was taken away.",
    "internal": "matrixkit itself has a bug. Please report it, with `crash.log`.",
}
