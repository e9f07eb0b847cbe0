"""Variables that a cell takes from the host or its image: tool chains, and libraries' caches."""

import secrets
from pathlib import Path

import pytest
from support import images
from support.hub import running_hub

MODULES = ("LD_LIBRARY_PATH", "CPATH", "LIBRARY_PATH", "CUDA_HOME", "PKG_CONFIG_PATH")


@pytest.fixture
def image_with_old_caches(checkout, engine, image):
    name = f"matrixkit-test-caches:{secrets.token_hex(4)}"
    container = engine.containers.create(image, "true")
    variables = "TRANSFORMERS_CACHE=/old PYTORCH_PRETRAINED_BERT_CACHE=/older HF_HOME=/hf"
    container.commit(*name.split(":"), changes=[f"ENV {variables}"])
    container.remove()
    yield name
    images.remove_snapshots_under(checkout.root.parent)
    engine.api.remove_image(name)


def outputs(checkout):
    return {name: cell["output"].split() for name, cell in checkout.cells().items()}


def test_a_loaded_module_reaches_host_cells_and_no_container(checkout, image):
    env = {name: f"/modules/{name}" for name in (*MODULES, "PYTHONPATH", "TRANSFORMERS_CACHE")}
    suites = {
        "host": {"host": True},
        "glob": {"image": image, "pass_env": ["L*", "C*", "PKG_*", "TRANSFORMERS_*"]},
        "named": {"image": image, "pass_env": "CUDA_HOME"},
    }
    run = "echo " + " ".join(f"${name}" for name in env)
    checkout.configure(defaults={"run": run, "collect_tests": False}, suites=suites)
    checkout.run(env=env).exits(0)

    assert outputs(checkout) == {
        "host": [env[name] for name in MODULES],
        "glob": [],
        "named": ["/modules/CUDA_HOME"],
    }


def test_an_image_s_transformers_cache_is_the_hub_cache(checkout, image, image_with_old_caches):
    names = ("TRANSFORMERS", "PYTORCH_TRANSFORMERS", "PYTORCH_PRETRAINED_BERT", "HF_DATASETS")
    run = "echo " + " ".join(f"${{{name}_CACHE-unset}}" for name in names)
    suites = {
        "plain": {"image": image},
        "old": {"image": image_with_old_caches},
        "own": {"image": image_with_old_caches, "env": {"TRANSFORMERS_CACHE": "/mine"}},
    }
    checkout.configure(defaults={"run": run}, suites=suites).run().exits(0)

    assert outputs(checkout) == {
        # Each of the three would make transformers print a deprecation warning.
        "plain": ["unset", "unset", "unset", "/root/.cache/huggingface/datasets"],
        "old": ["/matrixkit/hub", "unset", "/matrixkit/hub", "/hf/datasets"],
        "own": ["/mine", "unset", "/matrixkit/hub", "/hf/datasets"],
    }


def test_set_up_fills_a_datasets_cache_that_each_offline_cell_can_write(checkout, place):
    suite = {
        **place,
        "offline": True,
        "setup": 'mkdir -p "$HF_DATASETS_CACHE"; echo prepared > "$HF_DATASETS_CACHE/rows"',
        # The library takes a lock there even to read, and keeps the results of `map` there.
        "run": 'cd "$HF_DATASETS_CACHE"; cat *; echo mapped > lock',
        "matrix": {"n": [1, 2]},
    }
    checkout.configure(suites={"s": suite}).run("-j", 1).exits(0)

    assert outputs(checkout) == {"s/1": ["prepared"], "s/2": ["prepared"]}
    assert not Path(checkout.env["HF_HOME"], "datasets").exists()


def test_a_pinned_data_set_that_set_up_may_not_have_loaded(checkout):
    with running_hub() as hub:
        commit = hub.publish("datasets/org/d", {"train.csv": "a\n1\n"})
        model = {"repo": "org/d", "type": "dataset", "revision": commit}
        setups = {"none": [], "main": "true", "pinned": f"true {commit}"}
        checkout.configure(
            defaults={"host": True, "offline": True, "models": [model], "run": "true"},
            suites={name: {"setup": setup} for name, setup in setups.items()},
        )
        said = {
            name: " ".join(checkout.run(name, env=hub.env).exits(0).text.split()) for name in setups
        }

    assert "finds org/d only if a set-up step has loaded it" in said["none"]
    assert f"load it there with revision='{commit}'" in said["main"]
    assert "load_dataset" not in said["pinned"]
