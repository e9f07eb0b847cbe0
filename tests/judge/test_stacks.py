from matrixkit.judge.stacks import dumps_in_log, stacks_of

DIAGNOSIS = """
--- matrixkit: Python stacks of process 412 ---
Fatal Python error: Aborted

Current thread 0x00007f (most recent call first):
  File "/workspace/train.py", line 7 in step
"""


def test_a_process_without_our_hooks_has_its_stack_read_from_the_log():
    [stack] = stacks_of(list(dumps_in_log(DIAGNOSIS)), "/workspace")
    assert (stack.process, stack.own_frame) == ("process 412", "train.py:7 in step")
