import pytest

from matrixkit.config.lock import Lock, read_lock
from matrixkit.model.errors import UsageError

DIGEST = "sha256:" + "ab" * 32


def test_no_file_pins_nothing(tmp_path):
    assert read_lock(tmp_path) == Lock()


def test_a_lock_is_read_as_typed(tmp_path):
    (tmp_path / "matrixkit.lock").write_text(
        f'format: 1\nimages: {{"vllm/tpu:nightly": "{DIGEST}"}}\n'
        "local_images: [mine:dev]\nmodels: {org/name: 0123456789012345678901234567890123456789}\n"
    )
    lock = read_lock(tmp_path)
    assert (lock.images, lock.models) == (
        {"vllm/tpu:nightly": DIGEST},
        {"org/name": "0123456789012345678901234567890123456789"},
    )
    assert [lock.covers(i) for i in ("vllm/tpu:nightly", "mine:dev", "mine")] == [True, True, False]


@pytest.mark.parametrize(
    ("text", "problem", "fix"),
    [
        ("", "damaged", "restore"),
        ("images: {}", "'format' is missing", "restore"),
        ("format: 1\nimages: {a: latest}", "matrixkit.lock:2: 'latest' is not an image", "restore"),
        ("format: 1\nimages: [a]", "expected a mapping", "restore"),
        ("format: 1\n<<<<<<< HEAD\nimages: {}\n", "not valid YAML", "restore"),
        ("format: 2\nnovelty: 1", "has format 2", "upgrade matrixkit"),
    ],
)
def test_a_damaged_or_newer_lock_is_refused(tmp_path, text, problem, fix):
    (tmp_path / "matrixkit.lock").write_text(text)
    with pytest.raises(UsageError) as caught:
        read_lock(tmp_path)
    assert problem in caught.value.problem
    assert fix in caught.value.fix
