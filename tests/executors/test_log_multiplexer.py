from matrixkit.executors.multi_node.log_multiplexer import LogMultiplexer


def test_lines_of_workers_are_not_mixed_and_none_is_held_for_ever():
    log = LogMultiplexer(2)
    log.write(1, b"a sec")
    said = log.read()
    log.write(0, b"one\ntw")
    log.write(1, b"ret\nand ")
    said += log.read() + log.read() + log.read()
    assert said == b"--- worker 1 ---\na secret\n--- worker 0 ---\none\n--- worker 1 ---\nand "
    assert log.read() == b"\n--- worker 0 ---\ntw"
    log.end(0)
    log.end(1)
    assert log.read() == b""
