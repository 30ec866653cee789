"""Filling an installation with every kind of row, through its API, commands and admin pages."""

import json
import re
import subprocess
import threading
import time
import uuid
from urllib.parse import urlsplit

from tests.releases.database import RULE, STAFF_PASSWORD, script_upstream
from tests.support.browser import post_sign_in
from tests.support.client import Client, user
from tests.support.environment import eventually
from tests.support.tools import mcp_over_http
from tests.support.upstream import call

ADMIN = "/admin/sotto_app"
FREE = {"input_price": 0, "output_price": 0}
OWN_TOOLS = [{"type": "function", "function": {"name": "ask", "parameters": {"type": "object"}}}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
SKILL_FILE = "---\nname: returns\ndescription: Handle returns.\nlicense: MIT\n---\nSee policy.\n"
# A sign-on needs a provider, so this takes the step that follows a verified one.
SIGN_ON = """
from sotto_app.services.access.sign_on import admit
admit({"iss": "https://login.invalid", "sub": "7", "preferred_username": "ann", "groups": "staff"})
"""
CONFIG = """
sign_on_groups:
  staff: {teams: [Support], roles: [Reader]}
"""
CASES = """input,expected,check
Has the kettle shipped?,shipped,contains
Has the cup shipped?,lost,contains
Is it polite?,The answer is polite.,judge
Do the impossible.,done,exact
"""


class Contents:
    """Fill a site, and gather in `known` the keys, run ids and requests that a test needs."""

    def __init__(self, site, upstream):
        self.site, self.upstream, self.clients = site, upstream, {}
        self.known = {"keys": {}, "unfinished": {}, "conversations": {}, "requests": []}
        self.known["shown"] = []  # texts that the admin's pages must have

    def fill(self):
        """Leave the site as a crash does, with work of every kind under way."""
        script_upstream(self.upstream, hold=threading.Event())
        # Only the server has this setting, so no worker empties the queue of runs to export.
        collector = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.upstream.origin}
        self.server = self.site.serve("--no-worker", **collector)
        self.admin = self.clients["admin"] = self.server.client
        post_sign_in(self.admin)
        self.add_configuration()
        self.add_people()
        self.add_skills()
        self.add_skill_source()
        worker = self.site.start("worker")
        self.add_scores_and_an_improvement()
        self.add_finished_chats()
        self.add_other_requests()
        self.add_responses_and_decisions()
        self.add_evaluations()
        self.add_conversations()
        self.add_reads()
        self.add_unfinished_work(worker)
        time.sleep(2)  # Counters are stored once a second.
        self.site.close()
        return self.known

    def create(self, path, **fields):
        reply = self.admin.post(f"/api/{path}/", json=fields)
        assert reply.is_success, (path, reply.text)
        return reply.json()

    def change(self, path, **fields):
        reply = self.admin.patch(f"/api/{path}/", json=fields)
        assert reply.is_success, (path, reply.text)

    def run(self, *arguments, **variables):
        ran = self.site.run(*arguments, **variables)
        assert ran.returncode == 0, ran.stdout + ran.stderr

    def add_key(self, name, **fields):
        self.known["keys"][name] = key = self.create("keys", name=name, **fields)
        self.clients[name] = Client(self.server.url, key["key"])
        return key

    def submit(self, path, files=None, **form):
        page = self.admin.get("/admin/").text
        form["csrfmiddlewaretoken"] = re.search(r'csrfmiddlewaretoken" value="(\w+)"', page)[1]
        reply = self.admin.post(path, data=form, files=files)
        assert reply.status_code in (200, 302) and "errorlist" not in reply.text, (path, reply.text)
        return reply

    def read(self, path, key="admin", **options):
        self.known["requests"].append({"key": key, "path": path, **options})

    def wait_for(self, run, status):
        eventually(lambda: self.admin.get(f"/api/runs/{run}/").json()["status"] == status, 90)
        return run

    def add_configuration(self):
        origin = self.upstream.origin
        for name, flags in {
            "look": {"read_only": True, "headers": {"X-Key": "a-tool-secret"}},
            "refund": {"needs_approval": True},
            "slow_safe": {"retry_safe": True, "timeout_seconds": 600},
            "slow_unsafe": {"timeout_seconds": 600},
        }.items():
            self.create("tools", name=name, url=f"{origin}/tools/{name}", **flags)
        hosted = {"base_url": f"{origin}/hosted/v1", "api_key": "an-upstream-secret"}
        self.create("upstreams", name="hosted", provider="deepseek", **hosted)
        self.create("upstreams", name="down", base_url=f"{origin}/down/v1", retries=0)
        route = {"upstream": "hosted", "upstream_model": "deepseek-reasoner"}
        prices = {"input_price": 100, "cached_input_price": 10, "output_price": 200}
        self.create("models", name="support", routes=[route], context_tokens=64000, **prices)
        routes = [{"upstream": "down"}, route | {"fallback": 1}]
        self.create("models", name="backed", routes=routes, **FREE)
        self.create(
            "models", name="small", profile={"system_role": False}, strategy="staged", **FREE
        )
        self.create("models", name="scripted", **FREE)
        self.create(
            "upstreams", name="claude", provider="anthropic", base_url=f"{origin}/claude/v1"
        )
        route = {"upstream": "claude", "upstream_model": "claude-sonnet-4-5"}
        self.create("models", name="claude", routes=[route], **prices)
        for name in ("clerk", "grader"):
            self.create(
                "models", name=name, thinking={"mode": "off"}, input_price=1, output_price=1
            )
        for name, fields in {
            "shop": {"webhook_url": f"{origin}/hooks/shop", "monthly_budget": 50},
            "flaky": {"webhook_url": f"{origin}/hooks/flaky", "requests_per_minute": 1000},
            "private": {"keep_no_text": True},
            "blind": {"hide_reasoning": True, "allowed_models": ["s*"], "allowed_tools": ["look"]},
            "revoked": {"expires_at": "2999-01-01T00:00:00Z"},
        }.items():
            key = self.add_key(name, **{"allowed_tools": ["*"]} | fields)
        self.admin.delete(f"/api/keys/{key['id']}/").raise_for_status()
        with mcp_over_http() as url:
            counts = {"tools-TOTAL_FORMS": 0, "tools-INITIAL_FORMS": 0}
            self.submit(f"{ADMIN}/mcpserver/add/", name="shop", url=url, **counts)
        self.mcp_origin = url.removesuffix("/mcp")
        tools = self.admin.get("/api/tools/").json()["results"]
        listed = [tool["name"] for tool in tools if tool["kind"] == "mcp"]
        self.admin.delete(f"/api/tools/{listed[-1]}/").raise_for_status()
        self.submit(f"{ADMIN}/memory/", url=f"{origin}/memory", api_key="a-memory-secret")

    def add_people(self):
        passwords = {"password1": STAFF_PASSWORD, "password2": STAFF_PASSWORD}
        form = self.admin.get("/admin/auth/user/add/").text
        groups = re.findall(r'value="(\d+)"[^<]*(?:<[^/][^<]*)*(?:Reviewer|Approver)', form)
        person = {"username": "reviewer", "is_staff": "on", "usable_password": "true"}
        self.submit("/admin/auth/user/add/", groups=groups, **person, **passwords)
        post_sign_in(Client(self.server.url, "none"), "reviewer", "a-wrong-password")
        passwords["username"] = "member"
        self.submit("/admin/auth/user/add/", **person | passwords)
        rules = {"monthly_budget": 500, "second_person_publishes": True}
        self.create("teams", name="Support", members=["member"], **rules)
        self.add_key("helpdesk", team="Support", owner="member", mask_personal_data=True)
        (self.site.folder / "sotto.yaml").write_text(CONFIG)
        self.run("config", "apply", "sotto.yaml")
        self.run("shell", "-c", SIGN_ON)

    def add_skills(self):
        orders = {"name": "orders", "description": "Questions on orders.", "keywords": ["teapot"]}
        self.create("skills", body="Be brief.", examples=["Where is my order?"], **orders)
        self.change("skills/orders", body="Be kind.")
        self.change("skills/orders", body="Be a draft.", draft=True)
        folder = self.site.folder / "returns"
        folder.mkdir()
        (folder / "SKILL.md").write_text(SKILL_FILE)
        (folder / "policy.md").write_text("Thirty days.\n")
        (folder / "logo.png").write_bytes(bytes(range(256)))
        (folder / "label.sh").write_text("echo Return to sender > label.txt\n")
        self.run("skills", "import", folder.name)
        self.change("skills/returns", scripts_enabled=True)
        self.create("skills", name="retired", description="An old way.", body="Be gone.")
        self.admin.delete("/api/skills/retired/").raise_for_status()
        links = {"skills": ["returns"], "tools": ["look"], "skill_tools": True}
        self.create("models", name="agent", thinking={"effort": "high"}, **links, **FREE)
        self.change("tools/price", skills=["returns"])
        embedder = {"SOTTO_EMBEDDING_MODEL": "upstream:embedder"}  # It stores skills' vectors.
        self.run("skills", "match", "Where is my parcel?", **embedder)

    def add_skill_source(self):
        folder = self.site.folder / "handbook"
        folder.mkdir()
        (folder / "SKILL.md").write_text(SKILL_FILE.replace("returns", "repairs"))
        git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for arguments in (["init"], ["add", "."], ["commit", "--message=Add"]):
            subprocess.run([*git, *arguments], check=True, capture_output=True)
        source = {"name": "handbook", "publish": True, "interval_minutes": 0}
        self.create("skill-sources", url=folder.as_uri(), **source)
        self.create("skill-sources/handbook/sync")
        # This takes the machine's path out of the row. With no interval, it is never fetched.
        secrets = {"token": "a-git-token", "webhook_secret": "a-git-webhook-secret"}
        self.change("skill-sources/handbook", url="https://git.invalid/handbook.git", **secrets)

    def chat(self, messages, key="shop", model="support", **fields):
        """Start a run. Its reply is read again later, by repeating its `Idempotency-Key`."""
        messages = [user(messages)] if isinstance(messages, str) else messages
        content = json.dumps({"model": model, "messages": messages, **fields})
        headers = {"Idempotency-Key": str(uuid.uuid4())}
        reply = self.clients[key].post("/v1/chat/completions", content=content, headers=headers)
        assert "X-Sotto-Run-Id" in reply.headers, reply.text
        if reply.is_success and reply.headers.get("X-Sotto-Run-Status") != "awaiting_approval":
            self.read("/v1/chat/completions", key, content=content, headers=headers)
        return reply.headers["X-Sotto-Run-Id"]

    def respond(self, input, key="shop", **fields):
        body = {"model": "support", "input": input, **fields}
        reply = self.clients[key].post("/v1/responses", json=body).raise_for_status()
        return reply.headers["X-Sotto-Run-Id"]

    def add_finished_chats(self):
        labels = {"user": "customer-17", "metadata": {"plan": "pro"}}
        first = self.chat(
            "Where is my teapot? [look] [price]", server_tools=["look", "price"], **labels
        )
        self.chat(
            "Stream it.", model="scripted", stream=True, stream_options={"include_usage": True}
        )
        self.chat("Give two.", model="scripted", n=2)
        self.chat("Vote.", model="scripted", thinking={"samples": 3})
        self.chat("Revise.", model="scripted", thinking={"revisions": 1})
        self.chat("Ask Claude.", model="claude")
        self.chat("Recall. [query_facts]", server_tools=["query_facts"], **labels)
        self.chat("Write to dana@example.com.", "helpdesk")
        script = self.chat("Print a label. [run_skill_script]", skills=["returns"])
        self.read(f"/api/runs/{script}/files/label.txt", "shop")
        self.chat("Think apart.", model="small", thinking={"budget_tokens": 64})
        self.chat("Do not think.", thinking={"mode": "off"})
        self.chat("Stop early.", model="scripted", stop=["shipped"])
        self.chat("Be cut off.", max_completion_tokens=4)
        self.chat("Fall back.", model="backed")
        self.chat("Use a skill. [look]", model="agent", skills=["orders@1"])
        self.chat("Call no such tool. [missing]", server_tools=["look"])
        self.chat("Hide it. [look]", "blind", server_tools=["look"])
        self.chat("Do the impossible.")
        odd = {"type": "text", "text": "NUL \0, half a pair \ud83d, 茶壺"}
        self.chat([{"role": "system", "content": "Be exact."}, user([odd, IMAGE])], seed=7)
        self.create(f"runs/{first}/feedback", score=5, note="Quick.")
        self.submit(f"{ADMIN}/case/from-run/{first}/")
        self.submit(f"{ADMIN}/run/{first}/rate/", score=2, note="Too curt.")
        for fork in ({"position": 0, "effort": "high"}, {"position": 4, "skills": []}):
            self.wait_for(self.create(f"runs/{first}/fork", **fork)["id"], "completed")

    def add_other_requests(self):
        """Send a request of each other kind, all in one session."""
        message = {"messages": [user("Hello, Claude.")], "max_tokens": 4000}
        for path, body in [
            ("messages", {"model": "claude", **message}),
            ("messages", {"model": "support", "stream": True, **message}),
            ("embeddings", {"model": "scripted", "input": "A teapot"}),
            ("responses/compact", {"model": "support", "input": "A long story"}),
        ]:
            headers = {"X-Sotto-Session": "ticket-1042", "Idempotency-Key": str(uuid.uuid4())}
            request = {"content": json.dumps(body), "headers": headers}
            self.clients["shop"].post(f"/v1/{path}", **request).raise_for_status()
            if path == "messages":
                self.read("/v1/messages", "shop", **request)
        self.known["shown"] += ["ticket-1042"]

    def add_responses_and_decisions(self):
        first = self.respond("Hello. [look]", instructions="Be warm.", server_tools=["look"])
        previous = f"resp_{first.replace('-', '')}"
        job = self.respond("Audit it. [look]", background=True, server_tools=["look"])
        runs = [
            first,
            self.wait_for(job, "completed"),
            self.respond("And then?", previous_response_id=previous, stream=True),
            self.respond("Use mine. [ask]", tools=[{"type": "function", "name": "ask"}]),
            self.respond("Be cut off.", max_output_tokens=4),
            self.respond("Hide this one.", store=False),
            self.wait_for(self.respond("Do the impossible.", background=True), "failed"),
        ]
        for decision, fields, status in [
            ("approve", {"arguments": {"amount": 9}, "note": "Nine only."}, "completed"),
            ("reject", {"note": "Not this one."}, "completed"),
            ("cancel", {}, "cancelled"),
        ]:
            run = self.respond("Pay. [refund]", background=True, server_tools=["refund"])
            self.create(f"runs/{self.wait_for(run, 'awaiting_approval')}/{decision}", **fields)
            runs.append(self.wait_for(run, status))
        for run in runs:
            self.read(f"/v1/responses/resp_{run.replace('-', '')}", "shop")
        for run in (job, *runs[-4:]):
            self.read(f"/v1/responses/resp_{run.replace('-', '')}?stream=true", "shop")
        self.read(f"/v1/responses/resp_{runs[2].replace('-', '')}/input_items", "shop")
        job = self.wait_for(self.respond("Keep it.", "private", background=True), "completed")
        self.read(f"/v1/responses/resp_{job.replace('-', '')}", "private")
        self.known["response"] = previous

    def add_evaluations(self):
        (self.site.folder / "cases.csv").write_text(CASES)
        ran = self.site.run("eval", "cases.csv", "--model", "support", "--plain", "--effort", "low")
        assert "Evaluation 1" in ran.stdout, ran.stderr
        slow = "input,expected\nHas the pot shipped?,shipped\nAnswer slowly.,shipped\n"
        self.submit(f"{ADMIN}/testset/add/", {"file": ("slow.csv", slow)}, name="Shipping")

    def add_scores_and_an_improvement(self):
        judge = {"name": "Dates", "model": "grader", "rubric": "It gives a date."}
        self.create("judges", only_metadata={"judged": "yes"}, sample_percent=100, **judge)
        run = self.chat("When?", skills=["orders"], metadata={"judged": "yes"})
        eventually(lambda: "no date" in self.admin.get(f"/api/runs/{run}/").text, 60)
        for name in ("refunds", "exchanges"):
            self.create("skills", name=name, description=f"On {name}.", body="Say yes.")
        for thing in ("kettle", "lamp", "sofa", "drill", "scarf"):
            asked = f"Could I get money back for my {thing}?"
            run = self.chat(asked, model="clerk", skills=["refunds", "exchanges"])
            self.create(f"runs/{run}/feedback", score=1, note="It leaves out the time limit.")
        page = self.improve("refunds")
        eventually(lambda: RULE in self.admin.get("/api/skills/refunds/?draft=true").text, 90)
        assert RULE in self.admin.get(page).text
        self.known["shown"] += ["It gives no date.", "Users need the limit."]

    def improve(self, skill):
        """Start an improvement, and return the path of its page."""
        found = self.admin.get(f"{ADMIN}/skill/", params={"q": skill}).text
        number = re.search(r"/skill/(\d+)/change/", found)[1]
        form = {"model": "clerk", "proposer": "grader", "rounds": 1, "spending_cap": 2}
        return self.submit(f"{ADMIN}/skill/{number}/improve/", **form).headers["Location"]

    def add_conversations(self):
        """Note the next turn of a conversation whose tool round only Sotto knows of."""
        for key in ("shop", "private"):
            fields = {"tools": OWN_TOOLS, "server_tools": ["look"], "user": "customer-18"}
            messages = [user("Find my teapot. [look] [ask]")]
            run = self.chat(messages, key, **fields)
            messages.append({"role": "assistant", "tool_calls": [call("ask", "call_1_1")]})
            messages.append({"role": "tool", "tool_call_id": "call_1_1", "content": "Yes."})
            self.known["conversations"][key] = {"run": run, "messages": messages, "fields": fields}

    def add_reads(self):
        for run in self.admin.get("/api/runs/?page_size=500").json()["results"]:
            self.read(f"/api/runs/{run['id']}/")
            if "Hide it" in run["summary"]:
                self.read(f"/api/runs/{run['id']}/", "blind")
        for query in (
            *("page_size=500", "search=teapot", "search=茶壺", "skill=orders@2", "tool=look"),
            *("score=low", "end_user=customer-17", "metadata=plan=pro", "min_cost=0.005"),
            *("session=ticket-1042", "judge_score=low"),
        ):
            self.read(f"/api/runs/?status=completed&{query}")
        for name in (
            *("skills", "tools", "upstreams", "models", "keys", "skills/orders", "teams", "judges"),
            *("judges/1/figures", "skill-sources", "test-sets", "cases", "evaluations/1"),
        ):
            self.read(f"/api/{name}/")
        self.read("/api/audit/?page_size=500")
        self.read("/api/skills/refunds/?draft=true")
        catalog = self.create(f"keys/{self.known['keys']['shop']['id']}/catalog")
        self.read(f"{urlsplit(catalog['url']).path}/.well-known/agent-skills/returns.zip")
        self.known["shown"] += ["handbook", "helpdesk", "label.txt"]
        self.read("/api/skills/export.zip")
        self.read("/v1/models/support", "revoked")

    def add_unfinished_work(self, worker):
        runs = self.known["unfinished"]

        def start(name, text, key="shop"):
            tools = re.findall(r"\[(\w+)\]", text)
            runs[name] = self.respond(text, key, background=True, server_tools=tools)

        def evaluate():
            self.submit(f"{ADMIN}/evaluation/add/", test_set=2, models="support", concurrency=1)

        start("paused", "Pay me. [look] [refund]")
        start("paused_private", "Pay me. [refund]", "private")
        runs["paused_chat"] = self.chat("Pay me. [refund]", server_tools=["refund"])
        for run in runs.values():
            self.wait_for(run, "awaiting_approval")
        start("in_model_call", "Answer slowly. [look]")
        start("in_safe_tool", "Wait. [look] [slow_safe]")
        start("in_unsafe_tool", "Wait. [look] [slow_unsafe]")
        evaluate()
        stream = self.clients["shop"].stream(
            "POST",
            "/v1/chat/completions",
            json={"model": "support", "messages": [user("Stream slowly.")], "stream": True},
        )
        self._open_stream = stream, stream.__enter__()
        runs["foreground"] = self._open_stream[1].headers["X-Sotto-Run-Id"]
        eventually(lambda: self.upstream.open == 5, 90)
        self.known["undelivered"] = self.respond("Tell me.", "flaky", background=True)
        eventually(lambda: any(seen.path == "/hooks/flaky" for seen in self.upstream.seen), 90)
        alerts = eventually(
            lambda: [s for s in self.upstream.seen if s.path == "/hooks/alerts"], 60
        )
        self.known["alert"] = alerts[-1].body["id"]
        time.sleep(2)
        worker.kill()
        self.known["unscored"] = self.chat("And when?", metadata={"judged": "yes"})
        self.admin.get("/api/runs/?search=when").raise_for_status()  # Indexing queues its score.
        self.known["queued_improvement"] = self.improve("exchanges")
        (safe,) = (seen for seen in self.upstream.seen if seen.path == "/tools/slow_safe")
        self.known["tool_idempotency_key"] = safe.headers["Idempotency-Key"]
        start("queued", "Find my teapot later. [look]")
        runs["queued_fork"] = self.create(f"runs/{self.known['undelivered']}/fork", position=0)[
            "id"
        ]
        evaluate()
