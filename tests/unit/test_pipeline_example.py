"""The example pipeline, and the suite's own, against the kfp SDK."""

import json
import subprocess

import pytest
import yaml

from mlrack.settings import load_settings
from mlrack.site import Site
from mlrack.verify.workloads import WorkloadManifests
from tests.support.clusters import CHECKOUT
from tests.support.kfp_sdk import VERSION, kfp_python

EXAMPLE = CHECKOUT / "examples" / "pipeline.py"
ONE_STEP = """
import json, sys
from kfp import compiler, dsl

@dsl.container_component
def submit():
    return dsl.ContainerSpec(**json.loads(sys.argv[1]))

@dsl.pipeline(name="mlrack-verify")
def pipeline():
    submit().set_caching_options(False)

compiler.Compiler().compile(pipeline, "out.yaml")
"""


@pytest.fixture
def compiled(tmp_path):
    def run(*arguments):
        subprocess.run([kfp_python(), *arguments], cwd=tmp_path, check=True)
        return yaml.safe_load((tmp_path / "out.yaml").read_text())

    return run


def test_the_example_compiles_to_an_uncached_step_without_kubectl(compiled):
    spec = compiled(EXAMPLE, "out.yaml")
    assert not spec["root"]["dag"]["tasks"]["train"]["cachingOptions"].get("enableCache")
    inputs = spec["root"]["inputDefinitions"]["parameters"]
    assert [inputs[name]["defaultValue"] for name in ("namespace", "queue", "gpus")] == [
        "ml-jobs",
        "gpu-queue",
        1,
    ]
    assert "kubectl" not in json.dumps(spec)
    assert f"kfp=={VERSION}" in EXAMPLE.read_text()


def test_the_examples_step_needs_nothing_that_a_bundle_lacks(compiled):
    [executor] = compiled(EXAMPLE, "out.yaml")["deploymentSpec"]["executors"].values()
    step = executor["container"]
    assert step["image"] == load_settings({}).verify_python_image
    assert step["command"][:2] == ["python", "-c"]  # A Python component starts with pip.
    assert "{{" not in step["command"][2]  # Argo would take that for a variable.


def test_the_suites_pipeline_is_what_the_sdk_would_compile(compiled, tmp_path):
    workloads = WorkloadManifests(Site(load_settings({})))
    ours = workloads.pipeline_spec(workloads.pytorchjob())
    step = json.dumps(ours["deploymentSpec"]["executors"]["exec-submit"]["container"])
    (tmp_path / "one_step.py").write_text(ONE_STEP)
    assert compiled("one_step.py", step) == {**ours, "sdkVersion": f"kfp-{VERSION}"}
    assert "{{" not in step  # Argo would take that for a variable.
