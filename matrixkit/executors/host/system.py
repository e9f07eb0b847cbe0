"""All that the host executor does differently on Windows."""

import sys

if sys.platform == "win32":
    from matrixkit.executors.host.windows import (
        SCRIPTS,
        SITE_PACKAGES,
        HostProcess,
        apart,
        link_folder,
        open_shell,
        remove_file,
        user_environment,
    )
else:
    from matrixkit.executors.host.posix import (
        SCRIPTS,
        SITE_PACKAGES,
        HostProcess,
        apart,
        link_folder,
        open_shell,
        remove_file,
        user_environment,
    )

__all__ = [
    "SCRIPTS",
    "SITE_PACKAGES",
    "HostProcess",
    "apart",
    "link_folder",
    "open_shell",
    "remove_file",
    "user_environment",
]
