import subprocess
import sys

import pytest
from support.checkout import wait_for

from matrixkit.agent.identity import (
    has_died_here,
    own_identity,
    owner_mark,
    sees_containers_of,
    sees_jobs_of,
)
from matrixkit.executors.docker.payload import BOOTSTRAP


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_container_that_never_got_its_job_uses_no_device(tmp_path):
    owner, job = str(tmp_path), b"head -n 1; true"
    command = [*BOOTSTRAP, owner_mark(owner)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as first:
        wait_for(lambda: sees_containers_of(owner))
        assert not sees_jobs_of(owner)

        first.stdin.write(b"%d\n%s" % (len(job), job))
        assert wait_for(lambda: sees_jobs_of(owner))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_on_a_cluster_a_machine_of_the_same_name_may_be_another():
    machine, boot, namespace, pid, _ = own_identity().split(" ")
    assert has_died_here(f"{machine} {boot} {namespace} {pid} 0")
    assert not has_died_here(f"{machine} another-boot {namespace} {pid} 0")
