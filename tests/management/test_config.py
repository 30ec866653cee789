from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from sotto_app.models import AuditEntry, McpServer, Model, Skill, Team, Tool, Upstream
from sotto_app.models.fields import decrypt_secret
from sotto_app.services.operations.config_file import SECTIONS
from tests.support.docs import example

LITELLM = """
model_list:
  - model_name: chat
    litellm_params: {model: openai/scripted, api_base: URL, api_key: os.environ/MY_KEY, rpm: 6}
    model_info: {input_cost_per_token: 3e-7, output_cost_per_token: 0.000002}
  - model_name: spare
    litellm_params: {model: ollama/qwen3:8b}
  - model_name: cloud
    litellm_params: {model: bedrock/claude, aws_secret_access_key: private}
router_settings:
  fallbacks: [{chat: [spare]}, {spare: [cloud]}]
general_settings: {master_key: private}
"""


@pytest.fixture
def apply(transactional_db, tmp_path, monkeypatch):
    monkeypatch.setattr("sotto_app.management.commands.config.call_command", lambda *a, **k: None)
    monkeypatch.setenv("UPSTREAM_OPENAI_API_KEY", "private-key")
    monkeypatch.setenv("SHOP_TOKEN", "private-token")

    def apply(text, *options, encoding="utf-8"):
        (file := tmp_path / "sotto.yaml").write_bytes(text.encode(encoding))
        call_command("config", "apply", file, *options, stdout=(out := StringIO()), stderr=out)
        return out.getvalue()

    return apply


@pytest.fixture
def sample():
    return example("config-file.md", "upstreams:")


def export():
    call_command("config", "export", "-", stdout=(out := StringIO()), stderr=StringIO())
    return out.getvalue()


def test_an_export_sets_up_an_empty_installation_alike(apply, sample, monkeypatch):
    apply(sample)
    source = {"kind": "mcp", "server": McpServer.objects.get(), "source_name": "find"}
    Tool.objects.create(name="find", description="Two\nlines: é", enabled=False, **source)
    Tool.objects.create(name="1e3", url="https://example.com/?token=private-url")
    Model.objects.create(name="4.10", input_price=0, profile={"off": {"a": 1e-7}})
    first = export()
    assert "private" not in first
    assert apply(first) == "Nothing to change.\n"

    for section in reversed(SECTIONS.values()):
        section.model.objects.all().delete()
    with pytest.raises(CommandError, match="TOOL_1E3_URL is not set"):
        apply(first)
    monkeypatch.setenv("TOOL_1E3_URL", "https://example.com/?token=private-url")
    monkeypatch.setenv("TOOL_REFUND_AUTHORIZATION", "Bearer private-token")
    apply(first.replace("\n", "\r\n"), encoding="utf-8-sig")
    assert export() == first
    assert decrypt_secret(Upstream.objects.get().sealed_api_key) == "private-key"
    assert Tool.objects.get(name="refund").read_headers() == {
        "Authorization": "Bearer private-token"
    }


def test_changes_are_shown_checked_and_made_once(apply, sample, monkeypatch):
    apply(sample)
    entries = AuditEntry.objects.count()
    assert apply(sample) == apply(sample, "--check") == "Nothing to change.\n"
    edited = sample.replace("500", "750")
    monkeypatch.setenv("UPSTREAM_OPENAI_API_KEY", "private-new")
    with pytest.raises(CommandError) as differs:
        apply(edited, "--check")
    assert differs.value.returncode == 1
    assert (Team.objects.get().monthly_budget, AuditEntry.objects.count()) == (500, entries)

    assert apply(edited).splitlines()[:2] == [
        "change upstreams: openai (api_key)",
        "change teams: Support (monthly_budget: 500.0 -> 750.0)",
    ]
    assert AuditEntry.objects.count() == entries + 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ref: main", "ref: 1.10", "handbook: ref: Write text"),
        ("monthly_budget: 500", "monthly_budget: 1,500", "Support: monthly_budget"),
        ("monthly_budget", "budget", "the nearest is 'monthly_budget'"),
        ("effort: low", "effort: loud", "support: thinking"),
        ("upstream: openai", "upstream: other", "route 1: upstream: There is no upstream"),
        ("- upstream: openai\n     ", "-", "route 1: upstream"),
        ("[refund]", "[refunds]", "There is no refunds"),
        ("teams:\n", "tools:\n", "Line 23 is not valid YAML: a name is repeated"),
        ("SHOP_TOKEN", "UNSET_TOKEN", "UNSET_TOKEN is not set"),
    ],
)
def test_a_mistake_is_named_and_nothing_changes(apply, sample, old, new, message):
    with pytest.raises(CommandError, match=message):
        apply(sample.replace(old, new))
    assert not Upstream.objects.exists()


@pytest.mark.parametrize("host", ["api.openai.com", "shop.example.com"])
def test_a_saved_secret_follows_a_new_url_only_if_supplied(apply, sample, monkeypatch, host):
    apply(sample)
    with monkeypatch.context() as unset:
        unset.delenv("UPSTREAM_OPENAI_API_KEY"), unset.delenv("SHOP_TOKEN")
        assert apply(sample) == "Nothing to change.\n"
        with pytest.raises(CommandError, match="not sent to a new URL"):
            apply(sample.replace(host, "other.example.com"))
    assert "url" in apply(sample.replace(host, "other.example.com"))


def test_a_skill_that_a_source_may_bring_is_noted(apply, sample):
    assert not Skill.objects.exists()
    assert "There is no skill tone" in apply(sample.replace("tools: [refund]", "skills: [tone]"))


def test_a_litellm_file_serves_requests_and_names_the_rest(apply, sotto, new_upstream, monkeypatch):
    monkeypatch.setenv("MY_KEY", "private-key")
    upstream = new_upstream()
    said = apply(text := LITELLM.replace("URL", upstream.url))
    for name in ("chat: rpm", "cloud: the whole", "fallbacks of spare", "master_key"):
        assert name in said
    assert "private" not in said
    chat = Model.objects.get(name="chat")
    assert (chat.input_price, chat.output_price) == (0.3, 2)
    assert [(r.upstream_model, r.fallback) for r in chat.routes.all()] == [
        ("scripted", 0),
        ("qwen3:8b", 1),
    ]
    assert "Nothing to change." in apply(text)

    chat.routes.filter(fallback=1).delete()
    assert sotto.chat(model="chat").status == 200
    assert upstream.seen[0].headers["authorization"] == "Bearer private-key"
