"""What the watchdog runs once matrixkit has been killed: it deletes that run's Jobs."""

from __future__ import annotations

import time

from matrixkit.backends.kubernetes.api import Api
from matrixkit.backends.kubernetes.manifest import SESSION


def main(context: str, namespace: str, scratch: str, session: str) -> None:
    api = Api(context or None, namespace or None, scratch)
    # The second time is for a request that was on its way.
    for pause in (0, 2):
        time.sleep(pause)
        for job in api.list("jobs", labelSelector=f"{SESSION}={session}")["items"]:
            api.delete_job(job["metadata"]["name"])
