"""Environment variables: which ones a script uses, and which ones `pass_env` carries."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache

# Where `module load` tells compilers and the loader to look. They go with PATH to a host cell.
TOOLCHAIN_VARIABLES = (
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "DYLD_FALLBACK_LIBRARY_PATH", "LIBRARY_PATH"),
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH"),
    *("CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "HIP_PATH"),
)
# transformers 4 prefers each of these to HF_HUB_CACHE.
OLD_HUB_CACHE_VARIABLES = (
    "TRANSFORMERS_CACHE",
    "PYTORCH_TRANSFORMERS_CACHE",
    "PYTORCH_PRETRAINED_BERT_CACHE",
)
# These describe the host's own folders and devices, so a glob does not pass them.
_HOST_ONLY = re.compile(
    r"PATH|HOME|PWD|TMPDIR|VIRTUAL_ENV|BASH_ENV|SSL_CERT_DIR|HF_HOME|HF_TOKEN_PATH"
    r"|(?:HF|HUGGINGFACE)_\w*CACHE|\w+_VISIBLE_(?:DEVICES|CHIPS)|MATRIX(?:KIT)?_\w+|"
    + "|".join((*TOOLCHAIN_VARIABLES, *OLD_HUB_CACHE_VARIABLES))
)
_USE = re.compile(
    r"""(?:
        \$\{?(?i:env:)                                  # PowerShell
      | \$\{?[#!]?                                      # $X, ${X:-default}, ${#X}
      | \$\((?=\w+\))                                   # make
      | \bprintenv\s+["']?
      | \[\s+-v\s+
      | (?:environ(?:\.get)?|getenv|GetEnvironmentVariable)\s*[\[(]\s*\\?["']
    )(\w+)""",
    re.VERBOSE,
)
_ARITHMETIC = re.compile(r"\(\((.{0,200}?)\)\)")


@cache
def variables_used(commands: tuple[str, ...]) -> frozenset[str]:
    """Find the variables whose values the text reads, not the words that look like one."""
    text = "\n".join(commands)
    in_arithmetic = re.findall(r"\w+", " ".join(_ARITHMETIC.findall(text)))
    return frozenset((*_USE.findall(text), *in_arithmetic))


def is_passed(name: str, patterns: Sequence[str]) -> bool:
    """Whether `pass_env` with these names and globs carries the variable."""
    if name in patterns:
        return True
    return not _HOST_ONLY.fullmatch(name) and any(fnmatchcase(name, glob) for glob in patterns)
