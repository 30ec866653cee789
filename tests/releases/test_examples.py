"""The examples in the manual of each release still run, and give what that manual says."""

import csv
import json
import re
import shutil
from contextlib import closing

import pytest

from tests.releases.checkout import HERE, Checkout
from tests.services.skills.test_sources import Repository
from tests.support import improving
from tests.support.client import Client, user
from tests.support.docs import list_examples, run_example
from tests.support.environment import ROOT, eventually, missing
from tests.support.upstream import Raw, Say, Upstream, call, refuse

ANSWER = "The answer is 54."
FREE = {"input_price": 0, "output_price": 0}
METRICS = {
    "sotto_requests_total": "status",
    "sotto_runs_total": "model status",
    "sotto_run_duration_seconds_count": "model",
    "sotto_tokens_total": "kind model",
    "sotto_cost_dollars_total": "model",
    "sotto_upstream_errors_total": "status upstream",
    "sotto_tool_calls_total": "outcome tool",
    "sotto_unfinished_runs": "status",
}


def read_examples(version):
    """Return the examples that a release added, by the name of their page."""
    parts = re.split(r"^## (\S+)\n", (HERE / version / "examples.md").read_text(), flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def reply(body):
    """Act as a model that calls a weather tool if it has one, and as that tool."""
    if "messages" not in body:
        return Raw({"celsius": 4, "data": [{"id": "llama3.1", "index": 0, "embedding": [1.0]}]})
    if body["model"] == "broken":
        return refuse("No.")
    if "Apologise once." in json.dumps(body):  # The demo model names the skill that it is given.
        return Say("parcel-help")
    tools = [tool["function"]["name"] for tool in body.get("tools", ())]
    if tools and "weather" in tools[0] and body["messages"][-1]["role"] == "user":
        return Say(tool_calls=[call(tools[0], city="Oslo")])
    return Say(f"<thinking>Let me see.</thinking>{ANSWER}")


class Manual:
    """A release's examples and an installation. Each address is replaced by a local server's."""

    def __init__(self, version, site, server, upstream):
        self.pages = read_examples(version)
        self.site, self.server, self.upstream = site, server, upstream
        self.admin = server.client

    def find(self, page, language, containing=""):
        blocks = list_examples(self.pages[page], language)
        (code,) = (code for _, code in blocks if containing in code)
        code = re.sub(r"(http://127.0.0.1|localhost):8088", self.server.url, code)
        elsewhere = r"http://(localhost|127.0.0.1):(8000|9000|11434|18390)"
        elsewhere += r"|https://(api.groq.com/openai|api.openai.com|(wiki|shop).example.com)"
        repository = (self.site.folder / "repository").as_uri()
        code = code.replace("https://git.example.com/team/skills.git", repository)
        return re.sub(elsewhere, self.upstream.origin, code).replace("YOUR_KEY", self.admin.key)

    def run(self, language, code, **variables):
        client = {"OPENAI_BASE_URL": f"{self.server.url}/v1", "OPENAI_API_KEY": self.admin.key}
        return run_example(self.site, language, code, **client, **variables)

    def run_shell(self, page, containing="", **variables):
        return self.run("sh", self.find(page, "sh", containing), **variables)

    def wait_for(self, run, status):
        eventually(lambda: self.admin.get(f"/api/runs/{run}/").json()["status"] == status, 60)
        return self.admin.get(f"/api/runs/{run}/").json()


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    upstream, folder = Upstream(), tmp_path_factory.mktemp("examples")
    upstream.script = reply
    shutil.copytree(ROOT / "skills_seed", folder / "skills_seed")
    ((_, tool),) = list_examples(read_examples("0.1.0")["tools"], "python")
    (folder / "shop.py").write_text(tool)
    ((_, cases),) = list_examples(read_examples("0.1.0")["evaluations"], "csv")
    (folder / "examples").mkdir()
    (folder / "examples/word-problems.csv").write_text(cases)
    variables = {
        "UPSTREAM_BASE_URL": upstream.url,
        "SKILLS_DIR": "skills_seed",
        "SOTTO_PYTHON_TOOLS": "shop.price",
        "SOTTO_ALLOWED_NETWORKS": "127.0.0.1",
        "SOTTO_ALERT_WEBHOOK_URL": f"{upstream.origin}/alerts",
    }
    with closing(Checkout().make_site(folder, **variables)) as site:
        yield site, site.serve(), upstream
    upstream.stop()


# The examples of 0.1.0


@pytest.fixture
def manual(installation):
    return Manual("0.1.0", *installation)


@pytest.mark.parametrize("page", ["README", "thinking", "clients", "library"])
def test_a_program_prints_the_thinking_and_the_answer(manual, page):
    blocks = (manual.find(page, *block) for block in list_examples(manual.pages[page], "python"))
    printed = manual.run("python", "\n".join(blocks))
    assert "Let me see." in printed and ANSWER in printed


def test_the_memory_adapter_answers(manual):
    program = manual.find("memory", "python") + "print(answer)"
    assert manual.run("python", program, STIGMEM_URL=manual.upstream.origin) == f"{ANSWER}\n"


def test_skills_are_read_matched_and_exported_in_python(manual):
    # By words alone, since the embedding model would have to be downloaded.
    matching = manual.find("matching", "python").replace("LocalEmbedder()", "None")
    program = f"{manual.find('skill-files', 'python')}\nskills = bundle.skills\n{matching}"
    assert re.match(r"code-review \S+ True \w", manual.run("python", program))
    assert (manual.site.folder / "skills.zip").read_bytes().startswith(b"PK")


def test_skills_are_imported_matched_and_created(manual):
    folder = manual.site.folder / "my-skills/release-notes"
    folder.mkdir(parents=True)
    (folder / "SKILL.md").write_text(manual.find("skill-files", "markdown"))
    assert "code-review" in manual.run_shell("skills", "sotto skills")
    manual.run_shell("skills", "curl")
    assert manual.admin.chat(skills=["haiku", "release-notes@1"]).content == ANSWER
    sent = manual.upstream.seen[-1].raw.decode()
    assert "Count 5, 7 and 5." in sent and "Put breaking changes first." in sent


def test_upstreams_and_a_model_are_created(manual):
    manual.run_shell("providers")
    assert manual.admin.chat(model="assistant").content == ANSWER
    assert manual.upstream.bodies[-1]["model"] == "Qwen/Qwen3-32B"
    profile = json.loads(manual.find("providers", "json")) | {"strategy": "visible_native"}
    manual.admin.patch("/api/models/assistant/", json={"profile": profile}).raise_for_status()
    manual.admin.chat(model="assistant", reasoning_effort="max", seed=1)
    sent = manual.upstream.bodies[-1]
    assert (sent["reasoning"], "seed" in sent) == ({"level": "high"}, False)


def test_a_server_tool_is_created_and_called(manual):
    assert ANSWER in manual.run_shell("tools")
    (called,) = (seen for seen in manual.upstream.seen if seen.path == "/weather")
    assert called.headers["Authorization"] == "Bearer the-tools-own-key"
    assert called.body == {"city": "Oslo"} and called.headers["Idempotency-Key"]
    assert manual.admin.get("/api/tools/price/").json()["parameters"]["required"] == ["item"]


def test_a_background_run_completes_and_a_paused_call_is_approved(manual):
    response = json.loads(manual.run_shell("long-runs", "/v1/responses"))
    eventually(lambda: manual.admin.get(f"/v1/responses/{response['id']}").json()["output"], 60)
    tool = {"name": "buy_weather", "url": f"{manual.upstream.origin}/buy", "needs_approval": True}
    manual.admin.post("/api/tools/", json=tool).raise_for_status()
    paused = manual.admin.chat(server_tools=["buy_weather"])
    assert paused.headers["X-Sotto-Run-Status"] == "awaiting_approval"
    manual.run_shell("long-runs", "/approve/", RUN=paused.run_id)
    manual.wait_for(paused.run_id, "completed")
    assert [seen.body for seen in manual.upstream.seen if seen.path == "/buy"] == [{"amount": 9}]


def test_a_run_is_rated_found_exported_and_forked(manual):
    skill = "/api/skills/support-reply/"
    for body in ("Be kind.", "Be kinder."):
        manual.admin.patch(skill, json={"body": body}).raise_for_status()
    run = manual.admin.chat("I want a refund.", skills=["support-reply"]).run_id
    failed = manual.admin.chat(model="broken").run_id
    manual.run_shell("review", "/feedback/", RUN_ID=run)
    found = json.loads(manual.run_shell("review", "search=refund"))["results"]
    assert [each["id"] for each in found] == [run]

    fork = json.loads(manual.run_shell("trying-again", RUN=run))["id"]
    assert manual.wait_for(fork, "completed")["metadata"]["forked_from"] == run
    manual.admin.post(f"/api/runs/{fork}/feedback/", json={"score": 5}).raise_for_status()
    manual.run_shell("review", "sotto runs export")
    with (manual.site.folder / "runs.csv").open(encoding="utf-8-sig") as file:
        assert failed in [row["id"] for row in csv.DictReader(file)]
    last = json.loads((manual.site.folder / "tuning.jsonl").read_text())["messages"][-1]
    assert (last["content"], last["reasoning_content"]) == (ANSWER, "Let me see.")


def test_runs_are_pruned_and_an_end_user_is_forgotten(manual):
    kept, erased = manual.admin.chat().run_id, manual.admin.chat(user="customer-17").run_id
    manual.run_shell("retention", "--days")
    assert manual.run_shell("retention", "--end-user").endswith('{"deleted":0}')
    statuses = [manual.admin.get(f"/api/runs/{run}/").status_code for run in (kept, erased)]
    assert statuses == [200, 404]


def test_keys_are_created_and_revoked(manual):
    key = manual.run_shell("keys", "sotto keys create").strip()
    headers = {"Authorization": f"Bearer {key}"}
    assert manual.admin.get("/v1/models", headers=headers).status_code == 200
    assert manual.admin.get("/v1/models/llama3.1", headers=headers).status_code in (403, 404)
    created = json.loads(manual.run_shell("keys", "curl"))
    manual.run("sh", manual.find("keys", "sh", "revoke").replace("7", str(created["id"])))
    assert manual.admin.get(f"/api/keys/{created['id']}/").json()["status"] == "revoked"


def test_an_evaluation_runs(manual):
    assert manual.run_shell("evaluations").count("1/2") == 3


def test_the_checks_pass(manual):
    assert "no issues" in manual.run_shell("security")
    assert "ok" in manual.run_shell("doctor")


def test_the_data_moves_to_another_database(manual):
    run = manual.admin.chat("An okapi").run_id
    manual.run_shell("backups", "reencrypt")
    manual.run_shell("backups", "dumpdata")
    moved = {"SOTTO_DATA_DIR": manual.site.folder / "moved"}
    manual.run_shell("backups", "loaddata", **moved)
    assert run in manual.run("sh", "sotto runs export --search okapi", **moved)


def test_the_routes_of_v1_answer(manual):
    sdk = manual.admin.sdk()
    response = sdk.responses.create(model="llama3.1", input="Hello")
    assert sdk.responses.retrieve(response.id).output_text == ANSWER
    assert len(sdk.responses.input_items.list(response.id).data) == 1
    sdk.responses.delete(response.id)
    assert manual.admin.get(f"/v1/responses/{response.id}").status_code == 404
    assert sdk.models.retrieve("llama3.1").id in [model.id for model in sdk.models.list()]
    assert sdk.embeddings.create(model="embedder", input="Hello").data[0].embedding == [1.0]
    assert manual.admin.chat(stream=True).headers["X-Accel-Buffering"] == "no"


def test_the_probes_metrics_and_log_keep_their_names(manual):
    admin = manual.admin
    tool = {"name": "old_weather", "url": f"{manual.upstream.origin}/old"}
    admin.post("/api/tools/", json=tool).raise_for_status()
    model = {"name": "priced", "input_price": 1, "output_price": 1, "tools": ["old_weather"]}
    admin.post("/api/models/", json=model).raise_for_status()
    run = admin.chat(model="priced").run_id
    admin.chat(model="broken")

    def list_missing_metrics():
        series = re.findall(r"^(sotto_\w+)\{(.*)\}", manual.run_shell("operations"), re.M)
        labels = {name: set(re.findall(r'(\w+)="', text)) for name, text in series}
        return [name for name in METRICS if labels.get(name) != set(METRICS[name].split())]

    eventually(lambda: not list_missing_metrics())
    assert admin.get("/health").status_code == 200
    assert (
        admin.get("/ready").json().items() >= {"ok": True, "database": True, "broker": True}.items()
    )
    (line,) = (json.loads(line) for line in manual.server.output.split("\n") if run in line)
    assert line["logger"] == "sotto_app.services.operations.metrics"
    assert {"time", "level", "process", "message", "status", "model", "key", "tokens"} < set(line)
    assert (line["run_id"], line["duration_ms"] >= 0) == (run, True)


# The examples that 0.2.0 added


@pytest.fixture
def added(installation):
    return Manual("0.2.0", *installation)


def test_the_readme_s_program_prints_the_thinking_and_the_answer(added):
    assert added.run("python", added.find("README", "python")) == f"Let me see.\n{ANSWER}\n"


def test_a_history_is_compacted_and_anthropics_client_is_answered(added):
    blocks = [added.find("clients", "python", text) for text in ("compact(", "Anthropic(")]
    printed = added.run("python", "\n".join(["import openai; client = openai.OpenAI()", *blocks]))
    assert printed == f"Let me see.\n{ANSWER}\n"
    counted = added.admin.sdk().responses.input_tokens.count(model="llama3.1", input="Hello")
    assert counted.input_tokens > 0
    message = {"model": "llama3.1", "messages": [user("Hello")]}
    assert added.admin.post("/v1/messages/count_tokens", json=message).json()["input_tokens"] > 0


def test_the_tutorial_shows_that_a_skill_helps(added):
    printed = ""
    for block in list_examples(added.pages["tutorial"], "sh", "python"):
        printed += added.run(block[0], added.find("tutorial", *block), KEY=added.admin.key)
    assert "0/8" in printed and "8/8" in printed


def test_a_header_names_a_session_and_another_chooses_skills(added):
    added.run_shell("review")
    assert len(added.admin.get("/api/runs/?session=ticket-1042").json()["results"]) == 1
    body = {"model": "llama3.1", "messages": [user("Hello")]}
    sent = added.admin.post(
        "/v1/chat/completions", json=body, headers={"X-Sotto-Skills": "debugging"}
    )
    run = added.admin.get(f"/api/runs/{sent.headers['X-Sotto-Run-Id']}/").json()
    assert [skill["name"] for skill in run["skills"]] == ["debugging"]


def test_scripts_are_enabled(added):
    code = added.find("scripts", "sh").removeprefix("sudo apt-get install bubblewrap\n")
    assert "sudo" not in code
    assert json.loads(added.run("sh", code))["scripts_enabled"] is True


def test_a_skill_with_metadata_is_synced_from_git(added):
    repository = Repository(added.site.folder / "repository")
    file = repository.write("changes")
    file.write_text(file.read_text().replace("# A comment.\n", added.find("skill-files", "yaml")))
    repository.commit()
    added.run_shell("skill-sources")
    skill = added.admin.get("/api/skills/changes/?draft=true").json()
    assert (skill["keywords"], skill["always_on"]) == (["changelog"], True)


def test_a_team_and_a_judge_are_made_and_then_set_up_from_a_file(added):
    added.run_shell("teams")
    added.admin.post("/api/models/", json={"name": "gpt-5-mini", **FREE}).raise_for_status()
    judge = json.loads(added.run_shell("judges"))
    (added.site.folder / "given.yaml").write_text(added.find("config-file", "yaml"))
    secrets = {"UPSTREAM_OPENAI_API_KEY": "an-upstream-secret", "SHOP_TOKEN": "a-tool-secret"}
    added.run("sh", "sotto config apply given.yaml", **secrets)
    assert added.admin.get("/api/teams/Support/").json()["mask_personal_data"] is True
    assert added.admin.get(f"/api/judges/{judge['id']}/").json()["model"] == "support"
    added.run_shell("config-file")
    assert "Support tone" in (added.site.folder / "sotto.yaml").read_text()


def test_models_are_compared_and_tuned(added):
    if not shutil.which("jq"):
        missing("jq")
    test_set = added.admin.post("/api/test-sets/", json={"name": "sums"}).json()
    cases = (added.site.folder / "examples/word-problems.csv").read_bytes()
    added.admin.post(f"/api/test-sets/{test_set['id']}/import/", content=cases).raise_for_status()
    code = added.find("evaluations", "bash").replace("curl -fsS", "curl")  # `run` has its own.
    printed = added.run("sh", code, SOTTO_URL=added.server.url)
    assert printed.endswith("false\ntrue\n")
    added.admin.post("/api/models/", json={"name": "MODEL", **FREE}).raise_for_status()
    rows = "".join(f"What is 54 plus 0 times {number}?,54\n" for number in range(20))
    (added.site.folder / "examples/sums.csv").write_text(f"input,expected\n{rows}")
    code = added.find("evaluations", "sh", "sotto tune").replace("word-problems", "sums")
    assert "20/20" in added.run("sh", code)  # It recommends nothing on fewer cases.
    assert "1/2" in added.run_shell("evaluations", "llamacpp")


def test_a_skill_is_improved(added):
    added.admin.post("/api/skills/", json=improving.SKILL).raise_for_status()
    for name in ("clerk", "strong-model"):
        added.admin.post("/api/models/", json={"name": name, **FREE}).raise_for_status()
    for request in improving.list_requests(5):
        run = added.admin.chat(request, model="clerk", skills=["refunds"]).run_id
        added.admin.post(f"/api/runs/{run}/feedback/", json={"score": 1, "note": improving.NOTE})
    added.upstream.script = improving.Models()
    try:
        added.run_shell("improving")
    finally:
        added.upstream.script = reply
    assert improving.RULE in added.admin.get("/api/skills/refunds/?draft=true").json()["body"]


def test_an_alert_a_log_line_and_the_refusals_keep_their_fields(added):
    model = {"name": "costly", "input_price": 45_000, "output_price": 0}  # 90 cents a call
    added.admin.post("/api/models/", json=model).raise_for_status()
    key = added.admin.post("/api/keys/", json={"name": "bot", "monthly_budget": 1}).json()
    with Client(added.server.url, key["key"]) as client:
        run = client.chat(model="costly").run_id
        assert client.chat(model="unpriced").error["code"] == "model_not_priced"
    alert = eventually(
        lambda: [b for b in added.upstream.bodies if b.get("type") == "budget.warning"], 60
    )[0]
    shown = json.loads(added.find("alerts", "json"))
    assert shown.keys() <= alert.keys() and shown["data"].keys() <= alert["data"].keys()
    (line,) = (json.loads(line) for line in added.server.output.split("\n") if run in line)
    assert json.loads(added.find("operations", "json")).keys() <= line.keys()
    series = f'sotto_refusals_total{{key="{key["id"]}",reason="model_not_priced"}}'
    assert series in added.admin.get("/metrics").text
