"""The file that every bash in a job reads first."""

from __future__ import annotations

import shlex


def pipefail_startup(inherited: str | None) -> str:
    """A BASH_ENV file. Unlike SHELLOPTS, it passes on no other option, such as `-e`."""
    earlier = shlex.quote(inherited) if inherited else ""
    chain = f"if [ -r {earlier} ]; then . {earlier}; fi\n" if earlier else ""
    return chain + "set -o pipefail\n"
