"""Cells that share a piece of set-up, and differ in the settings that do not enter its key."""

import pytest

HOST = {"host": True, "run": "true"}


@pytest.mark.parametrize("longest", ["1h", "off"])
@pytest.mark.parametrize("later_steps", [[], ["echo only here"]])
def test_a_shared_step_gets_the_longest_time_limit(checkout, longest, later_steps):
    suites = {
        "a-hurried": {"setup": ["sleep 1"], "setup_timeout": "0.2s"},
        "b-patient": {"setup": ["sleep 1", *later_steps], "setup_timeout": longest},
        "c-alone": {"setup": ["sleep 600"], "setup_timeout": "0.2s"},
    }
    checkout.configure(defaults=HOST, suites=suites).run().exits(1)

    assert checkout.statuses() == {
        "a-hurried": "passed",
        "b-patient": "passed",
        "c-alone": "timeout",
    }


def test_a_shared_build_gets_the_longest_time_limit(checkout, image, tmp_path):
    checkout.write({"box/Dockerfile": f"FROM {image}\nRUN sleep 2 # {tmp_path}\n"})
    suites = {
        "a-hurried": {"setup_timeout": "0.5s"},
        "b-patient": {"setup_timeout": "1h", "setup": "true"},
    }
    checkout.configure(defaults={"build": "box", "run": "true"}, suites=suites).run().exits(0)


def test_a_shared_step_gets_the_most_retries(checkout, tmp_path):
    defaults = {
        **HOST,
        "setup": f"[ -e {tmp_path}/tried ] || {{ touch {tmp_path}/tried; echo busy; exit 1; }}",
        "log_rules": [{"pattern": "busy", "cause": "licence", "fault": "transient"}],
    }
    suites = {"a": {"infra_retries": 0}, "b": {"infra_retries": 1}}
    checkout.configure(defaults=defaults, suites=suites).run().exits(0)


def test_each_cell_reads_a_failed_step_by_its_own_rules(checkout):
    rule = {"pattern": "no licence", "cause": "licence", "fault": "machine"}
    suites = {"a": {"log_rules": [rule]}, "b": {}, "c": {"retries": 1}}
    defaults = {**HOST, "setup": "echo no licence; exit 1"}
    done = checkout.configure(defaults=defaults, suites=suites).run().exits(1)

    causes = {name: cell["cause"] for name, cell in checkout.cells().items()}
    assert causes == {"a": "licence", "b": "setup", "c": "setup"}
    logs = list(checkout.root.glob(".matrixkit/runs/*/setup/*.log"))
    assert len(logs) == 2, done.text


@pytest.mark.parametrize("shared", ["step", "build"])
def test_a_failure_on_one_network_is_not_that_of_a_cell_on_another(
    checkout, image, tmp_path, shared
):
    checkout.write({"box/Dockerfile": f"FROM {image}\nRUN true # {tmp_path}\n"})
    base = {"step": {"image": image, "setup": f"true # {tmp_path}"}, "build": {"build": "box"}}
    suites = {"a": {"network": "matrixkit-no-such-network", "infra_retries": 0}, "b": {}}
    checkout.configure(defaults={**base[shared], "run": "true"}, suites=suites).run()

    statuses = checkout.statuses()
    assert statuses["a"] != "passed"
    assert statuses["b"] == "passed"


def test_a_build_that_decides_among_runtimes_gets_the_longest_time_limit(checkout, image, tmp_path):
    checkout.write({"box/Dockerfile": f"FROM {image}\nRUN sleep 2 # {tmp_path}\n"})
    checkout.configure(
        runtimes={"box": {"build": "box"}, "here": {"host": True}},
        defaults={"runtime": ["box", "here"], "run": "true"},
        suites={"a-hurried": {"setup_timeout": "0.5s"}, "b-patient": {"setup_timeout": "1h"}},
    )
    checkout.run().exits(0)


def test_a_shared_connection_gets_the_most_retries(checkout):
    # The proxy fails as a host that is down does.
    checkout.write({"ssh_config": "Host down\n  ProxyCommand false\n"})
    defaults = {
        "ssh": {"host": "down", "config": "ssh_config"},
        "run": "true",
        "accelerator": "gpu",
    }
    suites = {"a": {"infra_retries": 0}, "b": {"infra_retries": 1}}

    assert "trying again" in checkout.configure(defaults=defaults, suites=suites).run().exits(3).err
