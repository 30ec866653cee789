import pytest

from tests.support.environment import free_port


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SOTTO_RETENTION_DAYS", "a month"),
        ("SOTTO_TRUSTED_PROXIES", "nginx"),
        ("ALLOWED_HOSTS", "https://sotto.example.com"),
        ("REDIS_URL", "localhost:6379"),
        ("DATABASE_URL", "mysql://sotto:hunter2-hunter2@127.0.0.1/sotto"),
        ("DATABASE_URL", "postgresql://sotto:hunter2-hunter2@127.0.0.1:{closed}/sotto"),
    ],
)
def test_a_wrong_setting_stops_the_start_with_one_line(site, name, value):
    refused = site.run("serve", "--port", free_port(), **{name: value.format(closed=free_port())})
    (line,) = refused.stderr.splitlines()
    assert (refused.returncode, name in line, "hunter2" in line) == (1, True, False)


def test_servers_that_start_together_on_an_empty_database_all_come_up(site, postgres):
    site.variables["DATABASE_URL"] = postgres.new_database()
    servers = {
        port: site.start("serve", "--port", port, "--no-worker")
        for port in (free_port(), free_port())
    }
    for port, server in servers.items():
        server.wait_for(f"http://127.0.0.1:{port}/ready")
