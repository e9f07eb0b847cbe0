"""Container options."""

from docker.models import containers

from matrixkit.config.readers import DOCKER_PY_ARGUMENTS


def test_options_reach_the_container(checkout, image):
    shm = "df -k --output=size /dev/shm | tail -n 1"
    suites = {
        "ample": {"run": f"test $({shm}) -ge 1048576"},
        "shm": {"run": f"test $({shm}) = 8192", "shm_size": "8m"},
        "offline": {"run": 'test "$(ls /sys/class/net | grep -c eth)" = 0', "network": "none"},
        "raw": {
            "run": 'test "$HOSTNAME $RAW" = "node0 1"',
            "docker": {"hostname": "node0", "environment": {"RAW": 1}},
        },
        "no-mount": {"run": "true", "mounts": "absent:/data"},
        "no-workdir": {"run": "true", "workdir": "absent"},
    }
    done = checkout.configure(defaults={"image": image}, suites=suites).run().exits(1)

    cells = checkout.cells()
    passed = {name for name, cell in cells.items() if cell["status"] == "passed"}
    assert passed == {"ample", "shm", "offline", "raw"}, done.text
    assert (cells["no-mount"]["status"], cells["no-mount"]["cause"]) == ("error", "mount")
    assert not (checkout.root / "absent").exists()
    assert cells["no-workdir"]["reason"] == "the workdir /workspace/absent does not exist"


def test_a_misspelt_argument_is_refused_before_anything_runs(checkout):
    suites = {"ok": {"host": True}, "typo": {"image": "absent", "docker": {"hostnme": "node0"}}}
    done = checkout.configure(defaults={"run": "true"}, suites=suites).run().exits(2)
    assert "matrixkit.yaml:" in done.err
    assert "hostname" in done.err
    assert not list(checkout.root.glob(".matrixkit/runs/*"))


def test_the_known_arguments_are_those_of_docker_py():
    theirs = {*containers.RUN_CREATE_KWARGS, *containers.RUN_HOST_CONFIG_KWARGS}
    assert theirs | {"ports", "volumes", "network", "networking_config"} == DOCKER_PY_ARGUMENTS


def test_the_host_says_that_it_ignores_them(checkout):
    checkout.configure(suites={"s": {"host": True, "run": "true", "memory": "1g"}})
    assert "memory has no effect on the host" in checkout.run().exits(0).out
