"""What well-known lines say about a failure. Earlier rules win."""

from __future__ import annotations

import re

from matrixkit.judge.logs.outages import outage_cause
from matrixkit.judge.logs.phrases import ASSERTION, BUG
from matrixkit.model.settings import LogRule

NO_GPU = LogRule(
    pattern=r"no CUDA-capable device is detected|No CUDA GPUs are available|Found no NVIDIA driver"
    r"|CUDA_ERROR_NO_DEVICE|Unable to initialize backend '(?:cuda|gpu|tpu)'",
    cause="device",
    fix="check the driver and the container toolkit on this machine",
    fault="machine",
)
PORT = LogRule(
    pattern=r"(?i:address already in use)|EADDRINUSE|server socket has failed to listen",
    cause="port",
    fix='listen on "$MASTER_PORT", or give the cells that share a port an exclusive name',
    fault="transient",
)

BUILT_IN = (
    LogRule(
        pattern=r"uncorrectable (?:ECC|NVLink) error|GPU has fallen off the bus|GPU is lost"
        r"|system not yet initialized|CUDA unknown error|Unable to determine the device handle",
        cause="device",
        fix="reset or replace the GPU",
        fault="machine",
    ),
    LogRule(
        pattern=r"CUDA driver version is insufficient|NVIDIA driver on your system is too old"
        r"|Driver/library version mismatch|forward compatibility was attempted",
        cause="device",
        fix="update the driver, or set image to one for an older CUDA",
        fault="machine",
    ),
    LogRule(
        pattern=r"Failed to initialize NVML: Unknown Error|busy or unavailable"
        r"|TPU is already in use|open\(/dev/(?:vfio/|accel)\d+\): Device or resource busy",
        cause="device",
        fix="end the process that holds the device",
        fault="transient",
    ),
    LogRule(
        pattern=r"CUDA out of memory|CUDA error: out of memory|CUDA_ERROR_OUT_OF_MEMORY"
        r"|HIP out of memory|RESOURCE_EXHAUSTED.*(?i:memory|hbm)|CUBLAS_STATUS_ALLOC_FAILED"
        r"|[Cc]uda failure.*out of memory|No available memory for the cache blocks"
        r"|Free memory on device .* is less than desired",
        cause="gpu-memory",
        fix="use a smaller batch, more devices, or a larger model of accelerator (gpu:H100)",
    ),
    LogRule(
        pattern=r"failed to extend /dev/shm|Error while creating shared memory segment"
        r"|(?:insufficient|out of) shared memory|unable to (?:write to file|mmap).*</torch_"
        r"|No space left on device.*/dev/shm|/dev/shm.*No space left on device",
        cause="shared-memory",
        fix="raise shm_size",
    ),
    LogRule(
        pattern=r"No space left on device|Disk quota exceeded",
        cause="disk",
        fix="free some space, as with 'matrixkit clean'",
        fault="machine",
    ),
    LogRule(
        pattern=r"\bMemoryError\b|Cannot allocate memory|can't allocate memory|std::bad_alloc"
        r"|node running low on memory",
        cause="memory",
        fix="use less host memory, or raise memory",
    ),
    LogRule(
        pattern=r"GatedRepoError|Cannot access gated repo|trying to access a gated repo",
        cause="hub",
        fix="accept the model's terms on the Hub, and set HF_TOKEN",
        fault="machine",
    ),
    LogRule(
        pattern=r"outgoing traffic has been disabled|OfflineModeIsEnabled",
        cause="hub",
        fix="download it into the Hub cache first, or unset HF_HUB_OFFLINE",
    ),
    LogRule(
        pattern=r"(?:Repository|Revision)NotFoundError",
        cause="hub",
        fix="check the name and revision; a private repository needs HF_TOKEN",
    ),
    PORT,
    LogRule(
        pattern=r"invalid device ordinal|Duplicate GPU detected|Ranks are using the same GPU",
        cause="device",
        fix='raise devices, or start only "$MATRIXKIT_DEVICES" ranks',
    ),
    LogRule(
        pattern=r"no kernel image is available",
        cause="device",
        fix="build for this GPU, or choose a model with accelerator (gpu:H100)",
    ),
    NO_GPU,
    LogRule(
        pattern=r"NCCL error|nccl(?:System|Internal|Remote|UnhandledCuda)Error"
        r"|Watchdog caught collective operation timeout|unhandled (?:system|cuda) error"
        r"|remote process exited or there was a network error",
        cause="nccl",
        fix="see more with env: {NCCL_DEBUG: INFO}",
    ),
    LogRule(
        pattern=r"ModuleNotFoundError|No module named",
        cause="module",
        fix="install it in setup",
    ),
    LogRule(
        pattern=r"\$'.*\\r': command not found|^: invalid option",
        cause="script",
        fix="the script has Windows line endings; save it with LF, or set eol=lf in .gitattributes",
    ),
)

_RETRY_LATER = "try again later, or raise infra_retries"
OUTAGES = {
    cause: LogRule(pattern="", cause=cause, fix=_RETRY_LATER, fault="transient")
    for cause in ("hub", "network")
}


def matching(text: str) -> LogRule | None:
    return next((rule for rule in BUILT_IN if re.search(rule.pattern, text)), None)


def rule_for(text: str, context: str = "") -> LogRule | None:
    """Classify one error's text. `context` is as for `outage_cause`."""
    text = text[:4000]
    found = matching(text)
    if BUG.match(text):
        # It may quote a fault of the machine, but is none.
        return found if found and found.fault == "code" and not ASSERTION.match(text) else None
    return found or OUTAGES.get(outage_cause(text, context) or "")
