"""All that the host executor does differently on Windows."""

import sys

if sys.platform == "win32":
    from matrixkit.executors.host.process_windows import HostProcess
    from matrixkit.executors.host.system_windows import (
        SCRIPTS,
        SITE_PACKAGES,
        apart,
        link_folder,
        open_shell,
        remove_file,
        user_environment,
    )
else:
    from matrixkit.executors.host.process_posix import HostProcess
    from matrixkit.executors.host.shell_posix import open_shell
    from matrixkit.executors.host.system_posix import (
        SCRIPTS,
        SITE_PACKAGES,
        apart,
        link_folder,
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
