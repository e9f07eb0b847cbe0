"""Making matrixkit look installed from elsewhere, with the metadata that an installer writes."""

import json
import os

COMMIT = "0123456789abcdef0123456789abcdef01234567"
GIT_ORIGIN = {
    "url": "https://git.example.org/acme/matrixkit.git",
    "vcs_info": {"vcs": "git", "commit_id": COMMIT, "requested_revision": "main"},
}


def installed_from(checkout, folder, origin):
    """`origin` is the content of direct_url.json, or None. Returns the folder for `sys.path`."""
    info = folder / "site/nox_matrixkit-0.1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: nox-matrixkit\nVersion: 0.1.0\n")
    if origin is not None:
        (info / "direct_url.json").write_text(json.dumps(origin))
    paths = filter(None, [str(info.parent), checkout.env.get("PYTHONPATH")])
    checkout.env["PYTHONPATH"] = os.pathsep.join(paths)
    return info.parent
