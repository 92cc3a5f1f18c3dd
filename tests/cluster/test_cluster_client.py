"""The client against what is not a healthy cluster, and how it writes what it is given."""

import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import automl
from automl.cluster.address import jobs_url
from automl.cluster.fetching import write_folder


@pytest.fixture(autouse=True)
def no_cluster_in_the_environment(monkeypatch):
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_JOB_HEADERS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@contextmanager
def answering(status, body):
    """A server that says the same to everything. Yields its URL and the headers that it got."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            received.append(self.headers)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()


def test_addresses_are_read_as_ray_job_reads_them(monkeypatch):
    with pytest.raises(automl.InputError, match="No cluster is named"):
        jobs_url(None)
    monkeypatch.setenv("RAY_ADDRESS", "http://second:8265/")
    assert jobs_url(None) == "http://second:8265"
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "https://first")
    assert jobs_url(None) == "https://first"
    assert jobs_url("given:9000") == "http://given:9000"
    assert jobs_url("given") == "http://given:8265"


@pytest.mark.parametrize("address", ["ftp://head", "http://", "head:port", "http://[oops"])
def test_what_is_no_address_is_refused(address):
    with pytest.raises(automl.InputError, match="is not an address"):
        automl.Client(address)


@pytest.mark.parametrize("scheme", ["http://me:hush@", "ray://"])
def test_a_closed_port_is_named_without_its_password(scheme):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"{scheme}127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(automl.InputError, match="Cannot reach a Ray cluster") as raised:
            automl.Client(address, token="any").jobs()
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (200, "<html>", "is not Ray's Jobs API"),
        (200, "[]", "is not Ray's Jobs API"),
        (404, "", "is not Ray's Jobs API"),
        (502, "", "a proxy answers 502"),
    ],
)
def test_another_server_is_named(status, body, cause):
    with answering(status, body) as (url, _), pytest.raises(automl.InputError, match=cause):
        automl.Client(url, token="any").jobs()


def test_another_ray_is_refused_before_the_upload(tiny_job, monkeypatch):
    monkeypatch.setenv("RAY_JOB_HEADERS", '{"Team": "vision"}')
    with (
        answering(200, '{"ray_version": "2.40.0"}') as (url, received),
        pytest.raises(automl.InputError, match=r"runs Ray 2\.40\.0, and this release needs"),
    ):
        automl.Client(url, token="mine").submit(tiny_job, check=False)
    assert {(each["Authorization"], each["Team"]) for each in received} == {
        ("Bearer mine", "vision")
    }


def test_an_unreadable_token_file_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    with answering(401, "") as (url, _), pytest.raises(automl.InputError, match="no such file"):
        automl.Client(url).jobs()


@pytest.mark.parametrize("name", ["../out", "/out", "a/../../out", "a\\out", "C:out", ".git/x", ""])
def test_a_fetch_with_a_strange_name_writes_nothing(tmp_path, name):
    with pytest.raises(automl.AutomlError, match="which no run holds"):
        write_folder([("job.yaml", b""), (name, b"")], tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_fetch_leaves_alone_a_folder_that_was_filled_meanwhile(tmp_path):
    def files():
        yield "job.yaml", b"theirs"
        (tmp_path / "run").mkdir()
        (tmp_path / "run" / "job.yaml").write_bytes(b"mine")

    with pytest.raises(automl.InputError, match="overwrites nothing"):
        write_folder(files(), tmp_path / "run")
    assert [path.read_bytes() for path in tmp_path.rglob("*.yaml")] == [b"mine"]


def test_a_fetched_command_is_written_here_and_not_taken_from_the_cluster(tmp_path):
    result = json.dumps({"apply_command": "echo 'theirs'", "front_command": "echo"}).encode()
    (run := tmp_path / "run").mkdir()
    write_folder([("result.json", result)], run)
    assert json.loads((run / "result.json").read_text()) == {
        "apply_command": f"automl apply {run}/job.yaml {run}/policy.json --out applied",
        "front_command": f"automl apply {run}/job.yaml {run}/front/NAME.txt --out applied",
    }


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("from automl.cli.main import make_app; make_app()", "torch ray pydantic pyarrow"),
        (
            "from automl import Client; import automl.cli.job_text, automl.sweeping.terminal, "
            "automl.reporting.terminal, automl.api.progress",
            "torch",
        ),
    ],
)
@pytest.mark.slow
def test_help_and_following_a_job_load_nothing_slow(statement, unwanted):
    script = f"import sys; {statement}; print([m for m in {unwanted.split()} if m in sys.modules])"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
