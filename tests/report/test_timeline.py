from support.reporting import RecordBuilder

from matrixkit.report.html.timeline import timelines


def lanes(timeline):
    return [
        (lane.device and lane.device.id, [bar.result.id for bar in lane.bars], timeline.held(lane))
        for lane in timeline.lanes
    ]


def test_each_device_has_a_lane_and_other_cells_share_as_few_as_they_can(tmp_path):
    builder = RecordBuilder(tmp_path).add("idle", "skipped").add("lost")
    builder.add("retried", "failed", "passed", devices=[10], seconds=5)
    builder.add("wide", "passed", devices=[2, 10], start=10, seconds=10)
    for name, start in (("a", 0), ("b", 1), ("c", 2)):
        builder.add(name, "passed", start=start, seconds=2)
    (timeline,) = timelines(builder.finish())
    assert lanes(timeline) == [
        ("2", ["wide"], 50),
        ("10", ["retried", "retried", "wide"], 100),
        (None, ["a", "c"], 20),
        (None, ["b"], 10),
    ]
    assert (timeline.utilisation, timeline.ticks) == (75, [0, 5, 10, 15])


def test_machines_have_their_own_clocks_and_may_share_a_name(tmp_path):
    builder = RecordBuilder(tmp_path).add("late", "passed", devices=[0], start=9000, machine="b")
    for name in ("one", "other"):
        builder.add(name, "passed", devices=[0], seconds=100_000, machine="a")
    builder.add("instant", "passed", seconds=0, machine="c")
    a, b, c = timelines(builder.finish())
    assert lanes(a) == [("0", ["one"], 100), ("0", ["other"], 100)]
    assert a.ticks == [0, 18_000, 36_000, 54_000, 72_000]
    assert (b.seconds, b.utilisation) == (1, 100)
    assert c.utilisation is None
