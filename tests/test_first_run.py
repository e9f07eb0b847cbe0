import pytest


@pytest.mark.smoke
def test_a_red_cell_does_not_stop_the_others(checkout, place):
    checkout.write(
        {"examples/a/good/test_ci.sh": "echo fine", "examples/a/bad/test_ci.sh": "exit 7"}
    )
    discover = {"root": "examples", "dirs": "*/*", "script": "test_ci.sh"}
    checkout.configure(defaults=place, suites={"demo": {"discover": discover}})

    done = checkout.nox("-s", "examples(demo/*)").exits(1)

    assert "FAILED  2 cells: 1 passed, 1 failed" in done.out
    assert "Traceback" not in done.err
    cells = checkout.cells()
    assert (cells["demo/a/bad"]["status"], cells["demo/a/bad"]["exit_code"]) == ("failed", 7)
    assert (cells["demo/a/good"]["status"], cells["demo/a/good"]["output"]) == ("passed", "fine\n")
