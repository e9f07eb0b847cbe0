"""Many cells on the tests' Kubernetes cluster, with the requests that its API server saw."""

from __future__ import annotations

import json
import subprocess
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import IMAGE, Project, nox

_SCRIPT = Path(__file__).parents[1] / "tests/support/kubernetes.sh"
# The server logs only the requests of service accounts, so matrixkit gets one.
_LOG_IN = """
. "$0/env"
kubectl create serviceaccount bench >&2
kubectl create rolebinding bench --clusterrole admin --serviceaccount default:bench >&2
token=$(kubectl create token bench --duration 4h)
cp "$KUBECONFIG" "$1"
export KUBECONFIG=$1
kubectl config set-credentials bench --token "$token" >&2
kubectl config set-context --current --user bench >&2
echo "$REGISTRY"
"""


@contextmanager
def _started(folder: Path, kubeconfig: Path) -> Iterator[str]:
    """Gives the address of the cluster's registry."""
    subprocess.run([_SCRIPT, "up", folder, "2"], stdout=subprocess.DEVNULL, check=True)
    try:
        log_in = ["bash", "-ec", _LOG_IN, str(folder), str(kubeconfig)]
        yield subprocess.run(log_in, capture_output=True, text=True, check=True).stdout.strip()
    finally:
        subprocess.run([_SCRIPT, "down", folder], check=True)


def _requests(folder: Path) -> Counter[str]:
    seen: Counter[str] = Counter()
    for line in (folder / "logs/requests.jsonl").read_text().splitlines():
        request = json.loads(line)
        target = request.get("objectRef", {})
        seen[target.get("subresource") or f"{request['verb']} {target.get('resource')}"] += 1
    return seen


def kubernetes(scratch: Path) -> Iterator[str]:
    folder, kubeconfig = scratch / "cluster", scratch / "kubeconfig"
    with _started(folder, kubeconfig) as registry:
        project = Project(scratch / "project", suites={})
        project.env["KUBECONFIG"] = str(kubeconfig)
        suite = {"image": IMAGE, "kubernetes": True, "accelerator": "gpu", "devices": 1}
        # The first run pushes the image, and the nodes pull it.
        for count in (8, 20, 200):
            cells = {**suite, "run": "true", "matrix": {"n": list(range(count))}}
            project.configure(registry=f"{registry}/bench", suites={"s": cells})
            before = _requests(folder)
            used = project.usage(nox("s/*"))
            asked = _requests(folder) - before
            yield f"  {f'{count} no-op cells':40}{used}, {asked.total():,} requests"
            yield "    " + ", ".join(f"{number} {kind}" for kind, number in asked.most_common())
