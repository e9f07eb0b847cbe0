"""A list of runtimes is a preference, decided once. Nothing else falls back."""

import pytest
from support.registry import running_registry


def configure(checkout, runtimes, names, **settings):
    board = {"ids": [0], "files": [str(checkout.root / "no-such-device")]}
    runtimes = {"board": {"host": True, "accelerator": "board"}, "host": {"host": True}, **runtimes}
    suite = {"runtime": names, "run": "true", "matrix": {"n": [1, 2]}, **settings}
    return checkout.configure(accelerators={"board": board}, runtimes=runtimes, suites={"s": suite})


def outcomes(checkout):
    return {(cell["status"], cell["runtime"]) for cell in checkout.cells().values()}


def test_the_first_that_exists_is_used_and_the_run_says_why(checkout, image, tmp_path):
    with running_registry(tmp_path / "registry") as registry:
        absent = f"{registry.address}/absent:1"
        checkout.write({"on-absent/Dockerfile": f"FROM {absent}\n"})
        runtimes = {
            "pulled": {"image": absent, "secrets": "NOT_SET"},
            "built": {"build": "on-absent"},
            "local": {"image": image},
        }
        configure(checkout, runtimes, ["board", "pulled", "built", "local", "host"])
        checkout.run().exits(0)

    assert outcomes(checkout) == {("passed", "local")}
    summary = checkout.matrixkit("report").out
    for reason in ("not board:", f"not pulled: cannot pull {absent}", "not built: cannot pull"):
        assert summary.count(reason) == 1


def test_without_an_engine_the_host_is_used(checkout, tmp_path):
    configure(checkout, {"box": {"image": "any"}}, ["box", "host"])
    done = checkout.run("-j", 1, env={"DOCKER_HOST": f"unix://{tmp_path}/none"}).exits(0)

    assert outcomes(checkout) == {("passed", "host")}
    assert "not box: no Docker engine answers" in done.text


@pytest.mark.parametrize(("words", "env"), [(["--require-hardware"], {}), ([], {"CI": "true"})])
def test_in_ci_only_the_first_counts(checkout, words, env):
    configure(checkout, {}, ["board", "host"]).run(*words, env=env).exits(3)
    assert outcomes(checkout) == {("error", "board")}


def test_want_of_hardware_is_a_skip_and_no_verdict(checkout):
    configure(checkout, {}, "board").run().exits(3)
    assert outcomes(checkout) == {("skipped", "board")}


def test_a_broken_runtime_is_not_passed_over(checkout, image):
    checkout.write({"bad/Dockerfile": f"FROM {image}\nRUN false\n"})
    configure(checkout, {"bad": {"build": "bad"}}, ["bad", "host"]).run().exits(1)
    assert outcomes(checkout) == {("failed", "bad")}
