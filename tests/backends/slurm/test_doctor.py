"""`doctor` and `show` for cells on a cluster."""


def test_the_cluster_is_asked_and_nothing_is_submitted(checkout, slurm):
    suites = {
        "fits": {},
        "big": {"devices": 64},
        "lost": {"slurm": {"partition": "nowhere"}},
    }
    checkout.configure(defaults={"run": "true", "slurm": True, "accelerator": "gpu"}, suites=suites)
    lines = [
        " ".join(line.split()) for line in checkout.matrixkit("doctor").exits(3).out.split("\n")
    ]
    assert lines[0].startswith("ok machine Slurm answers for")
    assert lines[1].startswith("warning machine needs 64 gpu devices")
    assert "problem machine the cluster has no partition 'nowhere'" in lines
    assert not slurm.queue()
    assert "slurm.partition" in checkout.matrixkit("show", "lost").exits(0).out
    assert "  slurm " in checkout.matrixkit("show", "fits").exits(0).out
