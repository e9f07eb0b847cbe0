"""The table of log rules, against logs written in the shape that each tool prints."""

import subprocess
import sys

import pytest
from support.logs import find_evidence, prefixed, raised, torchrun

from matrixkit.model.settings import LogRule

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total"
URL = "https://huggingface.co/api/models/org/model"
OLD_429 = (
    f"huggingface_hub.errors.HfHubHTTPError: 429 Client Error: Too Many Requests for url: {URL}"
)
NEW_429 = f"""huggingface_hub.errors.HfHubHTTPError: (Request ID: Root=1-abc)

429 Too Many Requests: you have reached your 'api' rate limit.
Retry after 55 seconds (0/500 requests remaining in current 300s window).
Url: {URL}."""
NO_HUB = "OSError: We couldn't connect to 'https://huggingface.co' to load the files"
NCCL = """torch.distributed.DistBackendError: NCCL error in: x.hpp:275, unhandled system error
ncclSystemError: System call (e.g. socket, malloc) or external library call failed.
Last error:"""
TRAINING = "".join(f"step {step} loss 2.{step}\n" for step in range(100))


def vllm(error):
    return (
        prefixed(
            "\x1b[1;36m(EngineCore_DP0 pid=71)\x1b[0;0m ERROR 12-25 08:00:00 [core.py:708] ",
            raised(error),
        )
        + "[rank0]:[W1225 08:00:01.1 ProcessGroupNCCL.cpp:1538] Warning: WARNING: destroy_process\n"
        + raised("RuntimeError: Engine core initialization failed. See root cause above.")
    )


# Each with its cause and fault, where a rule applies, and words from the line to be quoted.
LOGS = {
    "torchrun, one rank out of memory": (
        torchrun(raised(OOM), raised("RuntimeError: [pair.cc:534] Connection closed by peer")),
        ("gpu-memory", "code"),
        "CUDA out of memory",
    ),
    "torchrun, a bug that the other ranks see as NCCL's": (
        torchrun(raised("KeyError: 'labels'"), raised(NCCL)),
        None,
        "KeyError: 'labels'",
    ),
    "torchrun, NCCL alone": (torchrun(raised(NCCL)), ("nccl", "code"), "NCCL error"),
    "torchrun, small /dev/shm": (
        "h:11:40 [0] shm.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-x to 9 bytes\n"
        + torchrun(raised(NCCL)),
        ("shared-memory", "code"),
        "failed to extend",
    ),
    "torchrun, a crash": (
        torchrun("step 1", last="Signal 11 (SIGSEGV) received by PID 11"),
        None,
        "SIGSEGV",
    ),
    "torchrun, a bare exit": (torchrun("step 1"), None, "exitcode: 1"),
    "torchrun, Hub outage": (torchrun(*[raised(NEW_429)] * 8), ("hub", "transient"), "429 Too"),
    "port": (
        raised(
            "torch.distributed.DistNetworkError: The server socket has failed to listen on any "
            "local network address. port: 29500, code: -98, name: EADDRINUSE"
        ),
        ("port", "transient"),
        "29500",
    ),
    "ECC, from C++": (
        "terminate called after throwing an instance of 'c10::Error'\n"
        "  what():  CUDA error: uncorrectable ECC error encountered\n"
        + "frame #0: c10::Error\n"
        * 50,
        ("device", "machine"),
        "ECC",
    ),
    "old driver": (
        raised("RuntimeError: The NVIDIA driver on your system is too old (found version 11040)."),
        ("device", "machine"),
        "too old",
    ),
    "vLLM, out of memory": (vllm(OOM), ("gpu-memory", "code"), "CUDA out of memory"),
    "vLLM, bad argument": (vllm("ValueError: 14 heads must be divisible by 4"), None, "14 heads"),
    "JAX, out of HBM": (
        raised("jaxlib._jax.XlaRuntimeError: RESOURCE_EXHAUSTED: Ran out of memory in hbm"),
        ("gpu-memory", "code"),
        "hbm",
    ),
    "disk, from a tool": (
        "cp: error writing 'model.bin': No space left on device\n",
        ("disk", "machine"),
        "model.bin",
    ),
    "module, inside pip": (
        prefixed("      ", raised("ModuleNotFoundError: No module named 'torch'"))
        + "  note: This error originates from a subprocess\n" * 8,
        ("module", "code"),
        "torch",
    ),
    "old Hub client": (raised(OLD_429), ("hub", "transient"), "429 Client Error"),
    "new Hub client": (raised(NEW_429), ("hub", "transient"), "429 Too Many"),
    "Hub, wrapped by the program": (
        raised(NEW_429, "RuntimeError: cannot load the model"),
        ("hub", "transient"),
        "429 Too Many",
    ),
    "Hub, gated": (
        raised("huggingface_hub.errors.GatedRepoError: 403 Client Error.", "OSError: no access"),
        ("hub", "machine"),
        "GatedRepoError",
    ),
    "Hub, misspelt": (
        raised("huggingface_hub.errors.RepositoryNotFoundError: 404 Client Error."),
        ("hub", "code"),
        "404",
    ),
    "Hub, offline": (
        raised(
            "LocalEntryNotFoundError: Not in cache and outgoing traffic has been disabled", NO_HUB
        ),
        ("hub", "code"),
        "outgoing traffic",
    ),
    "429, then an assertion": (
        raised(OLD_429) + raised("AssertionError: loss is 9.1"),
        None,
        "loss is 9.1",
    ),
    "an assertion, then 429": (
        raised("AssertionError: loss is 9.1") + raised(OLD_429),
        None,
        "loss is 9.1",
    ),
    "429, then a bug": (raised(OLD_429) + raised("TypeError: no"), None, "TypeError"),
    "429, then a bad result": (raised(OLD_429) + TRAINING + "accuracy too low", None, "too low"),
    "429, retried": (f"{OLD_429}\nRetrying in 1s [Retry 1/5].\naccuracy too low", None, "too low"),
    "memory probe, then a missing module": (
        raised(OOM) + TRAINING + raised("ModuleNotFoundError: No module named 'evaluate'"),
        ("module", "code"),
        "evaluate",
    ),
    "optional module": (f"No module named 'apex'\n{TRAINING}accuracy too low", None, "too low"),
    "warning": ("x.py:1: UserWarning: Found no NVIDIA driver\naccuracy too low", None, "too low"),
    "quoted code": (
        raised("ValueError: a", "TypeError: b", code="raise MemoryError(describe(size))"),
        None,
        "TypeError: b",
    ),
}


@pytest.mark.parametrize("name", LOGS)
def test_cause_and_evidence(name):
    log, verdict, words = LOGS[name]

    found = find_evidence(log, ())

    assert (found.rule and (found.rule.cause, found.rule.fault)) == verdict
    assert words in found.reason


PYTEST_FILE = f"""
import warnings
import pytest

def fetch(gated):
    if gated:
        raise OSError("Cannot access gated repo")
    raise OSError({OLD_429!r})

def test_skipped():
    pytest.importorskip("absent_flash_attn")

def test_loss():
    print({OLD_429!r}, "No module named 'apex'")
    warnings.warn("Found no NVIDIA driver")
    assert 9.1 < 3

def test_download():
    try:
        raise ValueError("bad status")
    except ValueError as error:
        try:
            fetch(False)
        except OSError as cause:
            raise RuntimeError("no model") from cause
"""


@pytest.mark.parametrize(
    ("chosen", "cause", "words"),
    [
        ("loss or skipped", None, "assert 9.1 < 3"),
        ("download or skipped", "hub", "429"),
        ("loss or download", None, "assert 9.1 < 3"),
    ],
)
def test_real_pytest_output(tmp_path, chosen, cause, words):
    (tmp_path / "test_model.py").write_text(PYTEST_FILE)
    command = [sys.executable, "-m", "pytest", "-ra", "-k", chosen]
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout

    found = find_evidence(output, ())

    assert (found.rule and found.rule.cause) == cause
    assert words in found.reason


def test_own_rules_go_first_and_the_last_written_wins():
    broad = LogRule(pattern="CUDA", cause="broad")
    narrow = LogRule(pattern="allocate 2", cause="narrow")

    assert find_evidence(raised(OOM), [broad]).rule is broad
    assert find_evidence(raised(OOM), [broad, narrow]).rule is narrow


def test_an_own_rule_cannot_blame_the_machine_for_a_later_assertion():
    rule = LogRule(pattern="licence server", cause="licence", fault="transient")

    assert find_evidence("licence server is down\n" + raised("OSError: no"), [rule]).rule is rule
    assert find_evidence("licence server is down\n" + raised("AssertionError"), [rule]).rule is None


def test_no_output_is_no_evidence():
    assert find_evidence("\n\x1b[0m\r", ()).line is None


@pytest.mark.parametrize("fault", [OLD_429, "OSError: [Errno 98] Address already in use"])
@pytest.mark.parametrize(
    "after",
    ["FAIL: accuracy 0.1", "check failed: loss rose", "next\n1\n2\n3\naccuracy is only 0.1"],
)
def test_a_fault_that_the_job_outlived_earns_no_retry(fault, after):
    found = find_evidence(f"{fault}\n{after}\n", ())

    assert (found.rule, found.line) == (None, after.splitlines()[-1])


def test_a_script_with_windows_line_endings_gets_a_hint(tmp_path):
    (tmp_path / "run.sh").write_bytes(b"true\r\n\r\n")
    output = subprocess.run(["bash", "run.sh"], cwd=tmp_path, capture_output=True, text=True).stderr

    assert "line endings" in find_evidence(output, ()).rule.fix
