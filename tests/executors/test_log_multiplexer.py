from matrixkit.agent.log import Log, worker_log
from matrixkit.agent.masking import Secrets
from matrixkit.executors.multi_node import log_multiplexer
from matrixkit.executors.multi_node.log_multiplexer import LogMultiplexer


def turn(output):
    data = output.read()
    return output.current, data


def test_lines_of_workers_are_not_mixed_and_none_is_held_for_ever():
    output = LogMultiplexer(2)
    output.write(1, b"a sec")
    assert turn(output) == (1, b"a sec")
    output.write(0, b"one\ntw")
    output.write(1, b"ret\nand ")
    said = [turn(output) for _ in range(4)]
    assert said == [(1, b"ret\n"), (0, b"one\n"), (1, b"and "), (0, b"tw")]
    output.end(0)
    output.end(1)
    assert output.read() == b""


def test_a_progress_bar_does_not_hold_up_the_others(monkeypatch):
    monkeypatch.setattr(log_multiplexer, "_MID_LINE_SECONDS", 0)
    output = LogMultiplexer(2)
    output.write(0, b"\r1%")
    output.read()
    output.write(0, b"\r2%")
    output.write(1, b"line\n")
    assert turn(output) == (1, b"line\n")


def test_a_secret_is_masked_though_another_worker_prints_in_its_middle(tmp_path):
    with Log(tmp_path / "a.log", Secrets(["hunter2-hunter2"])) as log:
        log.of_worker(0).write(b"key: hunter2-")
        log.of_worker(1).write(b"hello\n")
        log.of_worker(0).write(b"hunter2\n")

    lines = ["--- worker 0 ---", "key: ", "--- worker 1 ---", "hello", "--- worker 0 ---", "***"]
    assert log.path.read_text().splitlines() == lines
    assert worker_log(log.path, 0).read_text() == "key: ***\n"
