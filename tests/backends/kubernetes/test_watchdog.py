"""The program that deletes a killed run's Jobs."""

import subprocess
from unittest.mock import Mock

from matrixkit.backends.kubernetes import cluster
from matrixkit.model.settings import Kubernetes


def test_it_takes_no_module_from_the_project(tmp_path, monkeypatch):
    watchdog = Mock()
    monkeypatch.setattr(cluster, "Watchdog", watchdog)
    monkeypatch.setattr(cluster, "Api", Mock())
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    (tmp_path / "kubernetes.py").touch()
    cluster.Cluster(Kubernetes(context="absent"), Mock())

    done = subprocess.run(watchdog.call_args[0][0], cwd=tmp_path, capture_output=True, text=True)

    assert "no Kubernetes cluster is configured here" in done.stderr
