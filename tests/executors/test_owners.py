"""In a folder that a group shares, only what the cell made changes its owner."""

import os

import pytest
from support import needs
from support.places import everywhere

OWNER, COLLEAGUE = 61001, 61003
ADD = [
    'cd "$HF_HUB_CACHE"; touch theirs/new "theirs/two\nlines"; echo more >> theirs/old',
    "cp -p theirs/old copied; mkdir many; cd many; touch $(seq 450)",
]


def shared_cache(tmp_path, earlier_user):
    needs.root("give a folder to another user")
    (tmp_path / "hub/theirs").mkdir(parents=True)
    for name in ("theirs/old", "colleagues"):
        (tmp_path / "hub" / name).touch()
    owners = {".": OWNER, "theirs": earlier_user, "theirs/old": earlier_user}
    for name, user in {**owners, "colleagues": COLLEAGUE}.items():
        os.chown(tmp_path / "hub" / name, user, 61002)
    (tmp_path / "hub").chmod(0o777)
    return tmp_path / "hub"


def not_the_owners(cache):
    users = {str(path.relative_to(cache)): path.lstat().st_uid for path in cache.rglob("*")}
    assert len(users) == 457
    return {name: user for name, user in users.items() if user != OWNER}


@everywhere
def test_roots_earlier_files_stay_roots(checkout, place, tmp_path):
    cache = shared_cache(tmp_path / "machine/hf", 0)
    checkout.configure(suites={"s": {**place, "run": ADD}}).run().exits(0)

    assert not_the_owners(cache) == {"theirs": 0, "theirs/old": 0, "colleagues": COLLEAGUE}


@pytest.mark.parametrize("ending", ["true", "trap '' TERM; sleep 600"])
def test_the_earlier_files_of_a_containers_user_stay_theirs(checkout, image, tmp_path, ending):
    cache = shared_cache(tmp_path / "machine/hf", 1234)
    suite = {"image": image, "docker": {"user": 1234}, "run": [*ADD, ending], "timeout": "5s"}
    checkout.configure(suites={"s": suite}).run().exits(0 if ending == "true" else 1)

    assert not_the_owners(cache) == {"theirs": 1234, "theirs/old": 1234, "colleagues": COLLEAGUE}
