"""The deployment files against the schemas and tools that can check them without a cloud."""

import gzip
import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib
from importlib import metadata, resources
from pathlib import Path

import jsonschema
import pytest
from packaging.requirements import Requirement
from ruamel.yaml import YAML
from typer.main import get_command

from automl.cli.main import make_app
from automl.cluster.manifest import KIND_KEY
from automl.config.reading import read_job

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
SECRETS = {"RAY_AUTH_TOKEN": "a-token", "STORAGE_SECRET": "a-secret"}
MANIFESTS = ("cluster.yaml", "job.yaml")


def read(name):
    return YAML(typ="safe", pure=True).load(DEPLOY / name)


def forbidding_unknown_keys(schema):
    if "properties" in schema:
        properties = {k: forbidding_unknown_keys(v) for k, v in schema["properties"].items()}
        return {**schema, "properties": properties, "additionalProperties": False}
    inner = [key for key in ("items", "additionalProperties") if isinstance(schema.get(key), dict)]
    return schema | {key: forbidding_unknown_keys(schema[key]) for key in inner}


def compose(**variables):
    if shutil.which("docker-compose") is None:
        pytest.skip("needs `docker-compose` on PATH")
    command = ["docker-compose", "-f", DEPLOY / "compose.yaml", "--profile", "gpu"]
    return subprocess.run(
        [*command, "--env-file", os.devnull, "config", "--format", "json"],
        env={"PATH": os.environ["PATH"], **variables},
        capture_output=True,
        text=True,
    )


def test_compose_needs_a_token_publishes_only_to_localhost_and_is_not_root():
    done = compose(**SECRETS)
    assert done.returncode == 0, done.stderr
    project = json.loads(done.stdout)
    services = project["services"]
    assert {"head", "worker", "gpu-worker", "storage"} <= services.keys()
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert {service["user"] for service in services.values()} == {"1000:1000"}
    stages = re.findall(r"^FROM .* AS (\w+)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    for name in ("head", "worker", "gpu-worker"):
        environment = services[name]["environment"]
        assert (environment["RAY_AUTH_MODE"], environment["RAY_AUTH_TOKEN"]) == ("token", "a-token")
    built = [
        (each["image"], each["build"]["target"]) for each in services.values() if "build" in each
    ]
    assert sorted(built) == [(f"automl-compress:{stage}", stage) for stage in ("cpu", "cuda")]
    assert {"cpu", "cuda"} <= set(stages)
    (identity,) = json.loads(project["configs"]["s3"]["content"])["identities"]
    assert identity["credentials"][0]["secretKey"] == environment["AWS_SECRET_ACCESS_KEY"]
    compile(services["bucket"]["command"][-1], "bucket", "exec")


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_has_no_default_secret(missing):
    done = compose(**{name: value for name, value in SECRETS.items() if name != missing})
    assert done.returncode != 0
    assert missing in done.stderr


@pytest.mark.parametrize("name", MANIFESTS)
def test_kuberay_manifests_fit_the_schema(name):
    if not os.environ.get("KUBERAY_SCHEMAS"):
        pytest.skip("needs KUBERAY_SCHEMAS: a folder with ray{clusters,jobs}.v1.schema.json.gz")
    manifest = read(f"kuberay/{name}")
    path = Path(os.environ["KUBERAY_SCHEMAS"]) / f"{manifest['kind'].lower()}s.v1.schema.json.gz"
    schema = forbidding_unknown_keys(json.loads(gzip.decompress(path.read_bytes())))
    validator = jsonschema.Draft7Validator(schema)
    validator.validate(manifest)
    cluster = manifest["spec"].get("rayClusterSpec", manifest["spec"])
    cluster["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["imag"] = "misspelt"
    assert not validator.is_valid(manifest)


@pytest.mark.parametrize("name", MANIFESTS)
def test_kuberay_clusters_are_closed_and_scale_gpus_from_zero(name):
    spec = read(f"kuberay/{name}")["spec"]
    cluster = spec.get("rayClusterSpec", spec)
    assert cluster["authOptions"]["mode"] == "token"
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert cluster["rayVersion"].split(".")[:2] == metadata.version("ray").split(".")[:2]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        assert group["template"]["spec"]["securityContext"]["runAsNonRoot"]
    gpus = cluster["workerGroupSpecs"][-1]
    assert gpus["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert cluster["enableInTreeAutoscaling"]
    assert gpus["minReplicas"] == 0 < gpus["maxReplicas"]


def test_the_ray_job_retries_a_command_that_resumes_from_storage():
    job = read("kuberay/job.yaml")
    assert len(job["metadata"]["name"]) <= 47
    assert job["spec"]["backoffLimit"] > 0
    assert KIND_KEY in job["spec"]["metadata"]
    program, name, *arguments = shlex.split(job["spec"]["entrypoint"])
    assert (program, name) == ("automl", "run")
    given = get_command(make_app()).commands[name].make_context(name, arguments).params
    assert given["out"].startswith("s3://")
    assert given["stop_on_bad_input"]
    assert (
        read_job(ROOT / "automl/zoo/demo/job.yaml", given["overrides"]).workers.start_timeout > 600
    )


def test_the_launcher_file_fits_rays_schema_and_keeps_the_dashboard_private():
    launcher = read("launcher.yaml")
    schema = json.loads((resources.files("ray") / "autoscaler" / "ray-schema.json").read_text())
    jsonschema.validate(launcher, schema)
    assert launcher["auth_mode"] == "token"
    assert launcher["auth"]["ssh_user"] != "root"
    assert all(each["node_config"]["ImageId"] for each in launcher["available_node_types"].values())
    assert "--dashboard-host=127.0.0.1" in launcher["head_start_ray_commands"][-1]


def test_the_package_installs_beside_any_onnx_runtime_and_caps_only_ray():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    assert not [name for name in required if name.startswith("onnxruntime")]
    assert [name for name, versions in required.items() if "9999" not in versions] == ["ray"]
    assert "2.11.0" in required["torch"]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_images_are_not_root_and_pin_a_torch_that_the_package_takes(target):
    stage = (DEPLOY / "Dockerfile").read_text().partition(f" AS {target}\n")[2].split("\nFROM ")[0]
    assert re.findall(r"^USER (.*)", stage, re.MULTILINE) == ["1000:1000"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [*project["dependencies"], *project["optional-dependencies"]["torchvision"]]
    wanted = {each.name: each.specifier for each in map(Requirement, listed)}
    pins = dict(re.findall(r"(torch\w*)==(\S+)", stage))
    [extras] = re.findall(r"whl\)\[(.*)\]", stage)
    runtime = {"cpu": "cpu", "cuda": "gpu"}[target]
    assert {runtime, "gguf"} <= set(extras.split(",")) <= project["optional-dependencies"].keys()
    assert pins.keys() == {"torch", "torchvision"}
    assert all(version in wanted[name] for name, version in pins.items())
