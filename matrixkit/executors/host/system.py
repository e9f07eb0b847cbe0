"""All that the host executor does differently on Windows. Both modules define the same names."""

import sys

if sys.platform == "win32":
    from matrixkit.executors.host.windows import *  # noqa: F403
else:
    from matrixkit.executors.host.posix import *  # noqa: F403
