"""The cache manifest's rules, against a model of a tool that compares times."""

import random

import pytest

from matrixkit.executors.file_times import CacheManifest, Inputs, choose_times, tracked_caches
from matrixkit.source.frozen import File


def times_for(manifest, now, files, **more):
    inputs = Inputs("set-up", "source", tuple(files), **more)
    chosen = choose_times([manifest], inputs, now, ())
    return {path: time / 1e6 for time, paths in chosen.exactly.items() for path in paths}, chosen


@pytest.mark.parametrize("seed", range(20))
def test_no_object_is_stale_and_none_is_built_twice(seed):
    chance, stored, now = random.Random(seed), b"", 1000.5
    contents, objects, changed = dict.fromkeys("abcd", "0"), {}, set("abcd")
    for _ in range(60):
        manifest = CacheManifest.parse(stored)
        files = [File(path, text, chance.randrange(2000)) for path, text in contents.items()]
        times, chosen = times_for(manifest, now, files)
        stored = manifest.to_bytes()
        now += chosen.wait_seconds
        # A killed cell builds only some.
        for path in chance.sample(sorted(contents), chance.choice([1, 4])):
            # In whole seconds, as setuptools compares them.
            if path not in objects or int(times[path]) > int(objects[path][1]):
                assert path in changed
                objects[path] = (contents[path], now)
            assert objects[path][0] == contents[path]
            changed.discard(path)
        now += chance.choice([0.01, 5])
        path, text = chance.choice("abcd"), chance.choice("01")
        if contents[path] != text:
            contents[path] = text
            changed.add(path)


def test_what_else_gets_a_new_time():
    def renewed(before, after, now=200, **more):
        first, _ = times_for(
            manifest := CacheManifest(), 100, before, slot=more.pop("first_slot", "")
        )
        second, _ = times_for(manifest, now, after, **more)
        return sorted(path for path in second if second[path] != first.get(path))

    a, b, header = File("a.c", "1", 5), File("b.c", "1", 5), File("a.h", "1", 5)
    links = [File("link", target, 5, link=target) for target in ("a.c", "b.c")]
    assert renewed([a, b, header], [a, b, header]) == []
    assert renewed([a, b, header], [a, header]) == ["a.c"]
    assert renewed([a, b, links[0]], [a, b, links[1]]) == ["a.c", "b.c"]
    assert renewed([a], [a], now=50) == ["a.c"]
    assert renewed([a], [a, b], first_slot="0", slot="0") == ["b.c"]
    assert renewed([a], [a, b], first_slot="0", slot="1") == ["a.c", "b.c"]


def test_new_times_keep_the_checkouts_order():
    times, _ = times_for(CacheManifest(), 100, [File("a.proto", "1", 7), File("a_pb2.py", "1", 6)])
    assert times["a.proto"] > times["a_pb2.py"] > 100


@pytest.mark.parametrize("stored", [b"", b"{", b"[1]", b'{"other": 1}', b"\xff"])
def test_a_damaged_ledger_is_empty(stored):
    assert CacheManifest.parse(stored) == CacheManifest()


def test_caches_that_go_by_content_need_no_ledger():
    caches = {"a": "~/.cache/pip", "b": "~/.triton", "c": "~/.cache", "d": "build/triton"}
    assert tracked_caches(caches) == ["c", "d"]
