"""What each Python of a cell loads: it shows stacks on a timeout, and changes nothing else."""

import pytest

DEADLOCK = """
    import os, subprocess, sys, threading

    def send():
        threading.Event().wait()

    def receive():
        threading.Event().wait()

    if "RANK" in os.environ:
        (send, receive)[int(os.environ["RANK"])]()
    start = [sys.executable, *sys.argv]
    ranks = [subprocess.Popen(start, env={**os.environ, "RANK": rank}) for rank in "01"]
    ranks[0].wait()
"""


@pytest.fixture(params=["host", "container"])
def place(request):
    if request.param == "host":
        return {"host": True, "accelerator": "none"}
    return {"image": request.getfixturevalue("python_image"), "accelerator": "none"}


def test_a_timeout_shows_where_each_python_stood(checkout, place):
    checkout.write({"ring.py": DEADLOCK}).configure(
        defaults={**place, "timeout": "6s"},
        max_parallel=3,
        suites={
            "plain": {"run": "python3 ring.py 2>/dev/null"},
            "step": {"steps": ["python3 ring.py"]},
            "no-hooks": {"run": "python3 ring.py", "collect_tests": False},
        },
    )
    checkout.run().exits(1)

    cells = checkout.cells()
    for cell in (cells["plain"], cells["step"]):
        assert "rank 0 at ring.py:4 in send; rank 1 at ring.py:7 in receive" in cell["reason"]
        assert "Python stacks of rank 1" in cell["output"]
    for cell in cells.values():
        places = {"ring.py:4 in send", "ring.py:7 in receive", "ring.py:13 in <module>"}
        assert {stack["frame"] for stack in cell["stacks"]} == places


def test_a_python_sees_the_same_with_and_without_the_hooks(checkout, place):
    look = """
        import os, sys
        print(getattr(sys, "customized", None))
        print([os.path.relpath(each) for each in sys.path if "/lib/python" not in each])
        print(os.open("look.py", os.O_RDONLY))
    """
    checkout.write({"look.py": look, "own/sitecustomize.py": "import sys; sys.customized = 1"})
    run = [
        "python3 -W error look.py",
        "PYTHONPATH=own python3 look.py",
        'PYTHONPATH="$PYTHONPATH:own" python3 look.py',
        "python3 -I look.py",
        'PYTHONPATH="elsewhere:$PYTHONPATH" python3 look.py',
    ]
    checkout.configure(
        defaults={**place, "run": run}, suites={"with": {}, "without": {"collect_tests": False}}
    )
    checkout.run().exits(0)

    cells = checkout.cells()
    assert cells["with"]["output"].startswith("None\n['.']\n3\n1\n['.', 'own']\n")
    assert cells["with"]["output"] == cells["without"]["output"]


def test_a_script_that_reads_pythonpath_finds_its_own(checkout, place):
    checkout.write({"src/x.py": "", "go.sh": 'test "${PYTHONPATH:-empty}" = empty'}).configure(
        defaults=place,
        suites={
            "given": {"env": {"PYTHONPATH": "src"}, "run": "python3 $PYTHONPATH/x.py"},
            "in-a-file": {"run": "bash go.sh"},
        },
    )
    checkout.run().exits(0)


def test_an_error_gets_its_rank_where_the_launcher_gives_none(checkout, place):
    actor = """
        import os, ray
        os.environ["RANK"] = "3"
        print("Traceback (most recent call last):")
        print('  File "driver.py", line 9, in <module>')
        print(f"ray.exceptions.RayTaskError(KeyError): ray::Worker.step() (pid={os.getpid()})")
        print('  File "worker.py", line 5, in step')
        print("KeyError: 'tail'")
        raise SystemExit(1)
    """
    bug = "import os; {'0': 1}[os.environ['PMI_RANK']]"
    checkout.write({"bug.py": bug, "actor.py": actor, "ray.py": ""}).configure(
        defaults=place,
        suites={
            "mpi": {"run": "for n in 0 1; do PMI_RANK=$n python3 bug.py; done"},
            "ray": {"run": "python3 actor.py"},
        },
    )
    checkout.run().exits(1)

    cells = checkout.cells()
    assert cells["mpi"]["reason"] == "KeyError: '1' (rank 1, bug.py:1 in <module>)"
    assert cells["ray"]["reason"] == "KeyError: 'tail' (rank 3, worker.py:5 in step)"


def test_every_environment_of_a_container_gets_the_hooks_but_no_mounted_one(checkout, python_image):
    site = "lib/python3.11/site-packages"
    own = ["/srv/on-path", "/srv/slash", "/srv/on-path/envs/named", "/srv/linked", "/opt/other"]
    checkout.write({f"mounted/{site}/keep": ""})
    suite = {
        "image": python_image,
        "mounts": ["./mounted:/srv/mounted"],
        "setup": [*(f"mkdir -p {each}/{site}" for each in own), "ln -s /srv/linked ~/link"],
        "env": {"PATH": "/srv/on-path/bin:/srv/slash/bin/:/srv/mounted/bin:/usr/bin:/bin"},
        "run": "find /srv /opt/other -name matrixkit-hooks.pth",
    }
    checkout.configure(suites={"s": suite}).run().exits(0)

    found = checkout.cells()["s"]["output"].split()
    assert sorted(found) == sorted(f"{each}/{site}/matrixkit-hooks.pth" for each in own)
