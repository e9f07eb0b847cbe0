"""Set-ups under Apptainer share pip's and uv's downloads."""

from support.caching_index import running_caching_index, use_index
from support.installers import with_uv


def test_a_second_set_up_downloads_nothing(
    checkout, slurm, registry, engine, python_image, tmp_path
):
    reference = f"{registry.address}/python:1"
    engine.api.tag(python_image, reference)
    engine.api.push(reference)
    engine.api.remove_image(reference)
    place = with_uv(checkout, {"slurm": True, "image": reference})
    setup = "pip install first && uv pip install second"
    run = "python -c 'import first, second'"
    checkout.configure(suites={"s": {**place, "setup": setup, "run": run}})
    with running_caching_index(tmp_path / "index") as index:
        index.release("first")
        index.release("second")
        use_index(checkout, index)
        checkout.run().exits(0)
        assert index.downloads() == ["first", "second"]
        checkout.write({"edit": ""}).run().exits(0)
        assert index.downloads() == []

    assert "pip's and uv's downloads" in checkout.matrixkit("clean", "--all").exits(0).out
