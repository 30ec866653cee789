import pytest

APP = "https://app.example.com"


@pytest.fixture(autouse=True)
def listed(settings):
    settings.SOTTO_CORS_ORIGINS = [APP]


def test_a_listed_origin_passes_its_preflight_without_a_key(sotto):
    del sotto.headers["Authorization"]
    asked = {"Origin": APP, "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    reply = sotto.options("/v1/responses", headers=asked)
    assert reply.is_success
    assert reply.headers["Access-Control-Allow-Origin"] == APP
    assert reply.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"


def test_a_listed_origin_may_read_replies_and_their_run_id(sotto, stream):
    sotto.headers["Origin"] = APP
    headers = sotto.chat(stream=stream).headers
    assert headers["Access-Control-Allow-Origin"] == APP
    assert "X-Sotto-Run-Id" in headers["Access-Control-Expose-Headers"]


def test_a_listed_origin_may_read_errors(sotto):
    reply = sotto.get("/v1/models", headers={"Origin": APP, "Authorization": "Bearer wrong"})
    assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (401, APP)


@pytest.mark.parametrize("origin", [f"{APP}.example.net", "http://app.example.com", "null"])
def test_other_origins_are_given_nothing(sotto, origin):
    reply = sotto.options("/v1/responses", headers={"Origin": origin})
    assert "Access-Control-Allow-Origin" not in reply.headers
