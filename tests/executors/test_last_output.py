"""What a cell leaves when its script ends: output in filters, failed pipes, links."""

import os
import signal
import time

from support import images
from support.checkout import finished, wait_for
from support.leftovers import ProcessMarker

from matrixkit.executors.host import trees

FILTERS = {
    "tee": "exec > >(tee run.log) 2>&1; echo Traceback",
    "stamps": 'exec > >(while read l; do echo "$(date +%T) $l"; done); seq 30; echo Traceback',
    "late": "exec > >(sleep 1.2; cat); echo Traceback",
    "held-open": "exec > >(sort); sleep 600 & echo Traceback",
}


def test_nothing_passes_for_want_of_its_last_output(checkout, place, tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/token").write_text("token")
    suites = {name: {"run": run} for name, run in FILTERS.items()}
    suites["daemon"] = {"run": "sleep 600 &"}
    suites["sh-pipe"] = {"run": "false | cat", "shell": "sh"}
    suites["sh-good"] = {"run": "echo a | grep a", "shell": "sh"}
    suites["link"] = {
        "run": f'rm -rf "$MATRIXKIT_ARTIFACTS"; ln -s {tmp_path}/private "$MATRIXKIT_ARTIFACTS"'
    }
    checkout.configure(defaults={**place, "forbid": "Traceback"}, suites=suites)
    checkout.run("-j4").exits(1)

    cells = checkout.cells()
    passed = {name for name, cell in cells.items() if cell["status"] == "passed"}
    assert passed == {"daemon", "sh-good", "link"}
    assert all("Traceback" in cells[name]["output"] for name in FILTERS)
    assert cells["link"]["artifacts"] is None


def test_a_suspended_run_loses_no_output_of_a_container(checkout, image, tmp_path):
    images.only_on_docker("under Podman the cell waits for its reader, and so does not end")
    mark = ProcessMarker()
    run = "until [ -e /gate/open ]; do sleep .1; done; seq 150000; echo Traceback"
    cell = {"image": image, "run": run, "forbid": "Traceback", "env": mark.env}
    checkout.configure(suites={"c": {**cell, "mounts": f"{tmp_path}:/gate"}})
    process = checkout.start("matrixkit", "run")
    wait_for(mark.processes)
    process.send_signal(signal.SIGSTOP)
    try:
        (tmp_path / "open").touch()
        wait_for(lambda: not mark.processes(), seconds=60)
        # The engine gives a reader 2 s.
        time.sleep(3)
    finally:
        process.send_signal(signal.SIGCONT)
    assert finished(process).exits(1).out.count("150000\nTraceback\n") == 1


def test_files_of_one_size_and_second_are_told_apart(tmp_path):
    for name in ("stored", "live"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "version").write_text(name[0])
        os.utime(tmp_path / name / "version", (1000, 1000))
    trees.mirror(str(tmp_path / "stored"), str(tmp_path / "live"), clean_at=2**63)
    assert (tmp_path / "live/version").read_text() == "s"
