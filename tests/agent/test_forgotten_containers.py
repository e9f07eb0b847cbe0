import subprocess
import sys

import pytest
from support.checkout import wait_for

from matrixkit.agent.identity import owner_mark, sees_containers_of, sees_jobs_of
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
