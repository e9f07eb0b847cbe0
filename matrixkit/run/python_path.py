"""Whether a cell's scripts would notice the folder that the Python hooks add to PYTHONPATH."""

from __future__ import annotations

import posixpath
import re

from matrixkit.model.settings import Settings
from matrixkit.source.index import SourceIndex

_VALUE = r"\$(?:PYTHONPATH\b|\{PYTHONPATH(?::?-)?\})\"?"
# Adding a folder to it, or printing it, works alike with one more.
_HARMLESS = re.compile(rf"{_VALUE}:|:\"?{_VALUE}|^\s*(?:echo|printf|#).*", re.MULTILINE)
_READ = re.compile(r"\$\{?PYTHONPATH\b")
_SHELL_FILE = re.compile(r"[\w./-]+\.(?:ba)?sh\b")


def reads_python_path(settings: Settings, source: SourceIndex) -> bool:
    """Look at its scripts, and at the shell files that those name."""
    written = "\n".join(command for script in settings.scripts for command in script)
    files = {
        posixpath.normpath(posixpath.join(folder, name))
        for name in _SHELL_FILE.findall(written)
        for folder in (settings.workdir, ".")
    }
    texts = (written, *map(source.text, files))
    return any(_READ.search(_HARMLESS.sub("", text)) for text in texts)
