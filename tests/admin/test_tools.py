import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission

from sotto_app.models import McpServer, Memory, Model, Tool
from sotto_app.models.fields import decrypt_secret
from sotto_app.services.tools.registration import check_tools, register_declared
from tests.support.tools import add_tool, mcp_over_http, results
from tests.support.upstream import Raw, Say, call

TOOLS, SERVERS, MEMORY = (f"/admin/sotto_app/{name}/" for name in ("tool", "mcpserver", "memory"))
SECRET = "tool-secret-123456"


@pytest.fixture
def form(server, upstream):
    return {
        "name": "look",
        "url": f"{upstream.origin}/look",
        "headers": f"X-Key: {SECRET}\r\n\r\n",
        "timeout_seconds": 5,
        "enabled": "on",
    }


def test_a_tool_is_added_and_attached_and_its_secret_is_never_shown(admin_client, form):
    model = Model.objects.create(name="agent")
    refused = admin_client.post(f"{TOOLS}add/", form | {"parameters": '{"type": "string"}'}).text
    assert "must be a JSON Schema" in refused and "Enter these again" in refused
    admin_client.post(f"{TOOLS}add/", form | {"models": [model.pk]})
    tool = model.tools.get()
    pages = [admin_client.get(f"{TOOLS}{tool.pk}/{page}/").text for page in ("change", "history")]
    assert tool.read_headers() == {"X-Key": SECRET} and "Saved: X-Key" in pages[0]
    assert SECRET not in str([refused, *pages, *LogEntry.objects.values(), *Tool.objects.values()])


@pytest.mark.parametrize(
    ("schema", "fault"),
    [("{", "valid JSON"), ("[" * 3000, "nested too deeply"), ('{"default": NaN}', "no NaN")],
    ids=["broken", "deep", "nan"],
)
def test_a_refused_schema_comes_back_as_it_was_typed(admin_client, form, schema, fault):
    page = admin_client.post(f"{TOOLS}add/", form | {"parameters": schema})
    assert fault in page.text and page.context["adminform"].form["parameters"].value() == schema


def test_a_schema_of_an_old_draft_can_be_tried(admin_client, sotto, upstream):
    schema = {"$schema": "http://json-schema.org/draft-03/schema#", "required": True}
    add_tool(sotto, upstream, parameters=schema)
    assert admin_client.get(f"{TOOLS}{Tool.objects.get().pk}/try/").context["arguments"] == "{}"


def test_saved_headers_outlast_an_edit_but_do_not_follow_a_new_url(admin_client, form):
    admin_client.post(f"{TOOLS}add/", form)
    page, edit = f"{TOOLS}{Tool.objects.get().pk}/change/", form | {"headers": ""}
    assert admin_client.post(page, edit).status_code == 302
    moved = edit | {"url": f"{form['url']}/elsewhere"}
    assert "not sent to a new URL" in admin_client.post(page, moved).text
    assert Tool.objects.get().read_headers() == {"X-Key": SECRET}
    admin_client.post(page, moved | {"remove_headers": "on"})
    assert (Tool.objects.get().url, Tool.objects.get().read_headers()) == (moved["url"], {})


def test_trying_a_tool_calls_it_on_post_and_shows_its_result_as_text(admin_client, sotto, upstream):
    schema = {"properties": {"city": {"type": "string"}}, "required": ["city"]}
    add_tool(sotto, upstream, parameters=schema, enabled=False)
    upstream.will(Raw(b"<b>Rain</b>\0"))
    page = f"{TOOLS}{Tool.objects.get().pk}/try/"
    blank = admin_client.get(page).context["arguments"]
    assert (blank, upstream.seen) == ('{\n  "city": ""\n}', [])
    assert "is a required property" in admin_client.post(page, {"arguments": "{}"}).text
    assert "&lt;b&gt;Rain" in admin_client.post(page, {"arguments": '{"city": "Oslo"}'}).text


def test_someone_who_may_only_view_sees_every_page_and_calls_nothing(
    client, django_user_model, sotto, upstream
):
    add_tool(sotto, upstream, headers={"X-Key": SECRET})
    tool, server = Tool.objects.get(), McpServer.objects.create(name="shop", url=upstream.url)
    viewer = django_user_model.objects.create_user("viewer", is_staff=True)
    viewer.user_permissions.set(Permission.objects.filter(codename__startswith="view_"))
    client.force_login(viewer)
    pages = [TOOLS, SERVERS, MEMORY, f"{TOOLS}{tool.pk}/change/", f"{SERVERS}{server.pk}/change/"]
    assert {client.get(page).status_code for page in pages} == {200}
    deeds = [f"{TOOLS}{tool.pk}/try/", f"{SERVERS}{server.pk}/discover/", MEMORY]
    assert ({client.post(deed).status_code for deed in deeds}, upstream.seen) == ({403}, [])


def test_a_declared_tool_is_flagged_and_tried_but_not_redefined(admin_client, form, configure):
    configure(SOTTO_PYTHON_TOOLS=["os.path.basename"])
    register_declared()
    pk = Tool.objects.get().pk
    admin_client.post(f"{TOOLS}{pk}/change/", form | {"needs_approval": "on"})
    assert Tool.objects.values_list("needs_approval", "url").get() == (True, "")
    tried = admin_client.post(f"{TOOLS}{pk}/try/", {"arguments": '{"p": "a/b"}'})
    assert tried.context["result"]["text"] == "b"


def test_an_mcp_server_is_added_and_a_tool_chosen_tried_and_used(
    admin_page, server, sotto, upstream
):
    page = admin_page
    add_tool(sotto, upstream, "fail")
    with mcp_over_http() as url:
        page.goto(f"{server}{SERVERS}add/")
        page.fill("[name=name]", "shop")
        page.fill("[name=url]", url)
        page.click("[name=_save]")
        page.get_by_text("Tools listed: 6. New: 6.").wait_for()
        assert Tool.objects.get(source_name="fail").name == "shop_fail"
        assert sotto.chat(server_tools=["math_add"]).status == 400
        page.locator("tr", has_text="math_add").locator("[type=checkbox][name$=-enabled]").check()
        page.click("[name=_continue]")
        page.get_by_text("was changed successfully").wait_for()
        page.get_by_text("List its tools again").click()
        page.get_by_text("Tools listed: 6. New: 0.").wait_for()
        page.locator("tr", has_text="math_add").get_by_text("Try").click()
        page.fill("#arguments", '{"a": 20, "b": 22}')
        page.get_by_text("Call the tool").click()
        assert page.inner_text("#result pre") == "42"
        upstream.will(Say(tool_calls=[call("math_add", a=2, b=3)]), Say("Five."))
        sotto.chat(server_tools=["math_add"])
        assert results(upstream.bodies[1]) == ["5"]


def test_a_server_that_cannot_be_listed_is_saved_with_the_reason(admin_client, form, upstream):
    upstream.will(Raw({}, status=401))
    page = admin_client.post(f"{SERVERS}add/", form | {"_save": ""}, follow=True).text
    assert "could not be listed" in page and "401" in page
    assert [(check.subject, check.ok) for check in check_tools()] == [("MCP server look", False)]


def test_memory_is_turned_on_and_given_to_a_model_in_one_step(admin_client, server, upstream):
    upstream.will(Raw({"facts": [], "cursor": None}))
    model = Model.objects.create(name="agent")
    form = {"url": upstream.origin, "models": [model.pk]}
    page = admin_client.post(MEMORY, form | {"api_key": SECRET}, follow=True).text
    assert "The Stigmem node answers." in page and SECRET not in page
    assert (model.tools.count(), decrypt_secret(Memory.objects.get().sealed_api_key)) == (5, SECRET)
    assert "not sent to a new URL" in admin_client.post(MEMORY, form | {"url": upstream.url}).text
    admin_client.post(MEMORY, {"url": ""})
    assert (model.tools.count(), Tool.objects.filter(withdrawn=False).count()) == (0, 0)


def test_a_node_from_the_admin_obeys_the_address_policy(admin_client, server, upstream, configure):
    configure(SOTTO_HOST="0.0.0.0")
    saved = admin_client.post(MEMORY, {"url": upstream.origin}, follow=True).text
    page = f"{TOOLS}{Tool.objects.get(name='query_facts').pk}/try/"
    tried = admin_client.post(page, {"arguments": "{}"}).text
    assert "SOTTO_ALLOWED_NETWORKS" in saved and "SOTTO_ALLOWED_NETWORKS" in tried
    assert upstream.seen == []


def test_a_command_can_be_neither_added_nor_changed_in_the_admin(admin_client, upstream):
    assert "required" in admin_client.post(f"{SERVERS}add/", {"name": "files", "url": ""}).text
    declared = McpServer.objects.create(name="files")
    counts = {"tools-TOTAL_FORMS": 0, "tools-INITIAL_FORMS": 0}
    edit = counts | {"name": "other", "url": upstream.url}
    assert admin_client.post(f"{SERVERS}{declared.pk}/change/", edit).status_code == 302
    assert McpServer.objects.values_list("name", "url").get() == ("files", "")


@pytest.mark.parametrize("on_servers_page", [True, False])
def test_a_stale_page_saves_only_the_switches_that_were_moved(admin_page, server, on_servers_page):
    shop = McpServer.objects.create(name="shop", url="http://127.0.0.1:1/mcp")
    tool = Tool.objects.create(name="pay", kind="mcp", server=shop, retry_safe=True)
    path = f"{SERVERS}{shop.pk}" if on_servers_page else f"{TOOLS}{tool.pk}"
    admin_page.goto(f"{server}{path}/change/")
    Tool.objects.update(needs_approval=True)
    admin_page.locator("[type=checkbox][name$=retry_safe]").first.uncheck()
    admin_page.click("[name=_save]")
    admin_page.get_by_text("was changed successfully").wait_for()
    assert Tool.objects.values_list("needs_approval", "retry_safe").get() == (True, False)
