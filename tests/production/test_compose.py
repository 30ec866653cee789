"""The compose file's own commands, as plain processes, behind the manual's nginx configuration."""

import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.support.browser import post_sign_in
from tests.support.client import Client, user
from tests.support.docs import example
from tests.support.environment import ROOT, clean_environment, eventually, free_port, missing
from tests.support.responses import respond, retrieve
from tests.support.servers import KEY, PASSWORD, Process
from tests.support.upstream import UPSTREAM_KEY, Say

HOST = "sotto.example.com"
SECRETS = {
    "SECRET_KEY": "0123456789abcdef" * 4,
    "SOTTO_API_KEY": KEY,
    "SOTTO_ADMIN_PASSWORD": PASSWORD,
    "POSTGRES_PASSWORD": "a/pass@word",
}


def compose_config(folder, variables, *arguments):
    program = shutil.which("docker-compose") or missing("docker-compose")
    shutil.copy(ROOT / "docker-compose.yml", folder)
    (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    options = {"cwd": folder, "env": clean_environment(), "capture_output": True, "text": True}
    return subprocess.run([program, *arguments, "config"], **options)


def test_no_secret_has_a_default(tmp_path):
    assert "in .env" in compose_config(tmp_path, {}).stderr
    assert all(f"${{{name}:?" in (ROOT / "docker-compose.yml").read_text() for name in SECRETS)


def test_the_scripts_file_relaxes_only_the_services_that_run_scripts(tmp_path):
    files = ["-f", "docker-compose.yml", "-f", ROOT / "docker-compose.scripts.yml"]
    services = yaml.safe_load(compose_config(tmp_path, SECRETS, *files).stdout)["services"]
    assert {name for name in services if "security_opt" in services[name]} == {"web", "worker"}


def start_nginx(site, sotto_port):
    """Its URL. The manual's ports and files are swapped for the test's own."""
    program, folder, port = shutil.which("nginx") or missing("nginx"), site.folder, free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout privkey.pem -out fullchain.pem"
    names = ["-subj", f"/CN={HOST}", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *names], cwd=folder, check=True, capture_output=True)
    servers = (
        example("deploying.md", "proxy_pass")
        .replace(":8088", f":{sotto_port}")
        .replace("listen 80", f"listen 127.0.0.1:{free_port()}")
        .replace("listen 443", f"listen 127.0.0.1:{port}")
        .replace("/etc/ssl/sotto", str(folder))
    )
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {folder};" for kind in kinds)
    head = f"daemon off; master_process off; pid {folder}/nginx.pid; events {{}}"
    (folder / "nginx.conf").write_text(f"{head} http {{ access_log off; {paths} {servers} }}")
    command = [program, "-e", "stderr", "-c", folder / "nginx.conf"]
    site.processes.append(nginx := Process(command, folder / "nginx.log"))
    nginx.wait_for(f"https://127.0.0.1:{port}/ready")
    return f"https://127.0.0.1:{port}"


@pytest.fixture
def stack(site, postgres, redis_server, upstream):
    given = {"ALLOWED_HOSTS": HOST, "SOTTO_EMBEDDING_MODEL": "off"}
    given |= {"UPSTREAM_BASE_URL": upstream.url, "UPSTREAM_API_KEY": UPSTREAM_KEY}
    config = compose_config(site.folder, SECRETS | given)
    assert config.returncode == 0, config.stderr
    port = free_port()
    local = (
        config.stdout.replace("postgresql://sotto@postgres:5432/sotto", postgres.new_database())
        .replace("redis://redis:6379/0", redis_server.url)
        .replace("127.0.0.1:8088/ready", f"127.0.0.1:{port}/ready")
    )
    site.services = services = yaml.safe_load(local)["services"]
    site.variables = services["web"]["environment"]
    assert services["worker"]["environment"] == services["migrate"]["environment"] == site.variables
    assert site.run(*services["migrate"]["command"][1:]).returncode == 0
    site.web = site.start(*services["web"]["command"][1:], "--port", port)
    site.start(*services["worker"]["command"][1:])
    site.url = start_nginx(site, port)
    return site


def test_the_stack_serves_behind_nginx_with_tls(stack, upstream):
    client = Client(stack.url, KEY)
    client.headers["Host"] = HOST
    assert client.get("/v1/models", headers={"Host": "web:8088"}).status_code == 200

    assert post_sign_in(client, Origin=f"https://{HOST}").status_code == 302
    assert all(cookie.secure for cookie in client.cookies.jar)
    assert "max-age" in client.get("/admin/").headers["Strict-Transport-Security"]

    queued = respond(client, background=True)
    eventually(lambda: retrieve(client, queued.id).body["status"] == "completed", 60)

    upstream.will(Say("The first words arrive before the last.", hold=(hold := threading.Event())))
    body = {"model": "scripted", "messages": [user("A private question")], "stream": True}
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = response.iter_lines()
        assert any('"content":"The' in line for line in lines)
        hold.set()
        assert "data: [DONE]" in lines

    with ThreadPoolExecutor(8) as pool:
        assert {each.status for each in pool.map(client.chat, ["Hello"] * 18)} == {200}
    counted = 'sotto_runs_total{model="scripted",status="completed"} 20.0'
    eventually(lambda: counted in client.get("/metrics").text)

    logs = [json.loads(line) for line in stack.web.output.splitlines() if line.startswith("{")]
    assert response.headers["X-Sotto-Run-Id"] in {line.get("run_id") for line in logs}
    for private in ("A private question", UPSTREAM_KEY, *SECRETS.values()):
        assert private not in stack.web.output

    web, worker = (stack.services[name]["healthcheck"]["test"][2:] for name in ("web", "worker"))
    subprocess.run([sys.executable, *web], check=True, env={})
    assert stack.run(*worker).returncode == 0
    assert stack.run("check", "--deploy", "--fail-level", "WARNING").returncode == 0
