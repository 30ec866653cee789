"""Which server-side tools a request is offered, and the built-in ones."""

import pytest

from sotto_app.models import ApiKey, Model
from sotto_app.services.access.keys import create_key
from sotto_app.services.skills import editing
from sotto_app.services.skills.catalog import hash_files, store_files
from sotto_app.services.skills.transfer import import_skills_dir
from tests.support.client import Client
from tests.support.tools import add_tool, error_in, offered, results
from tests.support.upstream import Say, call

AUTHOR = editing.Author("test", "api")
FILES = {"notes/fees.md": "\ufeffNo fee in Tromsø.".encode(), "logo.png": b"\x89PNG\xff"}
NEARLY = "A poem on roses, bees, tulips, ponds, frogs, apple trees, hedges, snails and old pallets"


def add_skill(name="refunds", files=None, **fields):
    store_files((files or {}).values())
    content = {"name": name, "description": "Pay a customer back.", "body": f"Rules of {name}."}
    return editing.create(content | {"files": hash_files(files or {})} | fields, AUTHOR)


def add_near_miss(**fields):
    description = "Arrange customs papers, freight insurance and pallets for a parcel sent abroad."
    return add_skill("shipping", FILES, description=description, **fields)


@pytest.fixture
def offer(sotto, upstream):
    def names(*messages, client=sotto, **fields):
        assert client.chat(*messages, **fields).status == 200
        return offered(upstream.bodies[-1])

    return names


@pytest.fixture
def use(sotto, upstream):
    """The results of the calls, made by a model that has the built-in tools."""
    Model.objects.create(name="agent", skill_tools=True)

    def make(*calls, text="Hello", **fields):
        upstream.will(Say(tool_calls=list(calls)), Say("Done."))
        assert sotto.chat(text, model="agent", **fields).content == "Done."
        return results(upstream.bodies[-1])

    return make


def read(path, skill="refunds", **more):
    return call("read_skill_file", f"call_{skill}_{path}", skill=skill, path=path, **more)


def test_tools_come_from_the_model_the_skills_and_the_request(sotto, upstream, offer):
    Model.objects.create(name="agent")
    add_skill(keywords=["refund"], frontmatter={"allowed-tools": "c Bash(git add:*)"})
    for name, fields in {"a": {"models": ["agent"]}, "b": {"skills": ["refunds"]}}.items():
        add_tool(sotto, upstream, name, **fields)
    for name in "cd":
        add_tool(sotto, upstream, name)
    assert (offer(), offer(model="agent"), offer("A refund, please")) == ([], ["a"], ["b", "c"])
    assert offer("A refund, please", model="agent", server_tools=["d", "a"]) == [*"abcd"]


def test_a_key_gets_only_the_tools_that_it_may_use(sotto, upstream, new_client, offer):
    Model.objects.create(name="agent", skill_tools=True)
    add_skill(files=FILES)
    add_tool(sotto, upstream, "crm_find", models=["agent"])
    add_tool(sotto, upstream, "pay", models=["agent"], skills=["refunds"])
    limited = new_client(allowed_tools=["crm_*"])
    upstream.will(Say(tool_calls=[call("pay")]), Say("Sorry."))
    granted = offer(client=limited, model="agent", skills=["refunds"])
    assert granted == ["crm_find", "read_skill_file"]
    assert "no tool named pay" in error_in(*results(upstream.bodies[-1]))
    assert limited.chat(server_tools=["pay"]).error["code"] == "tool_not_allowed"


def test_a_new_key_gets_no_tool_until_it_is_granted(sotto, upstream, new_client, offer):
    Model.objects.create(name="agent")
    add_tool(sotto, upstream, "pay", models=["agent"])
    made = sotto.post("/api/keys/", json={"name": "new"}).json()
    with Client(sotto.url, made["key"]) as new:
        assert new.chat(server_tools=["pay"]).status == 403
        assert offer(client=new, model="agent") == []
        sotto.patch(f"/api/keys/{made['id']}/", json={"allowed_tools": ["*"]})
        assert offer(client=new, model="agent") == ["pay"]
    assert offer(client=new_client(is_admin=True, allowed_tools=[]), model="agent") == ["pay"]


def test_the_trace_names_a_skills_tool_that_the_key_may_not_use(
    sotto, upstream, new_client, stream
):
    add_skill(frontmatter={"allowed-tools": "pay look absent"})
    for name in ("pay", "look"):
        add_tool(sotto, upstream, name)
    reply = new_client(allowed_tools=["look"]).chat(skills=["refunds"], stream=stream)
    (left_out,) = sotto.get(f"/api/runs/{reply.run_id}/").json()["left_out"]
    assert offered(upstream.bodies[0]) == ["look"] and left_out.startswith("pay tool")


def test_the_key_form_offers_each_tool_and_keeps_patterns(sotto, upstream, admin_page, server):
    for name in ("pay", "look"):
        add_tool(sotto, upstream, name)
    key, _ = create_key("shop", allowed_tools=["pay", "crm_*"])
    admin_page.goto(f"{server}/admin/sotto_app/apikey/{key.pk}/change/")
    choices = admin_page.locator("[name=chosen_tools] option").all_inner_texts()
    assert choices == ["All tools, including future ones", "look", "pay"]
    admin_page.locator(".field-chosen_tools .select2-search__field").fill("look")
    admin_page.keyboard.press("Enter")
    admin_page.click("[name=_save]")
    admin_page.get_by_text("was changed successfully").wait_for()
    assert sorted(ApiKey.objects.get(name="shop").allowed_tools) == ["crm_*", "look", "pay"]


@pytest.mark.parametrize(
    ("name", "reason"), [("absent", "no server-side"), ("off", "disabled"), ("load_skill", "built")]
)
def test_naming_a_tool_that_cannot_be_offered_is_refused(sotto, upstream, name, reason):
    add_tool(sotto, upstream, "off", enabled=False)
    answer = sotto.chat(server_tools=[name])
    assert (answer.status, reason in answer.error["message"], upstream.seen) == (400, True, [])


def test_the_clients_tool_wins_over_a_server_tool_of_its_name(sotto, upstream, service):
    upstream.will(Say(tool_calls=[call("look")]))
    own = {"type": "function", "function": {"name": "look"}}
    assert sotto.chat(tools=[own], server_tools=["look"]).calls == [call("look")]
    assert (upstream.bodies[0]["tools"], service.seen) == ([own], [])


def test_loading_near_misses_needs_turning_on_and_something_to_give(offer):
    Model.objects.create(name="agent", skill_tools=True)
    add_near_miss()
    assert offer(NEARLY) == offer("Hello", model="agent") == []
    assert offer(NEARLY, model="agent") == ["read_skill_file", "load_skill"]
    assert offer(model="agent", skills=["shipping"]) == ["read_skill_file"]


def test_a_fired_skills_file_is_listed_and_read(use, upstream):
    add_skill(files=FILES)
    assert use(read("./notes/fees.md"), skills=["refunds"]) == ["No fee in Tromsø."]
    assert "notes/fees.md" in upstream.bodies[0]["tools"][0]["function"]["description"]


def test_only_text_files_of_the_runs_skills_can_be_read(use):
    add_skill(files=FILES)
    add_skill("payroll", FILES)
    calls = [read("absent.md"), read("logo.png"), read("notes/fees.md", "payroll")]
    absent, binary, foreign = map(error_in, use(*calls, skills=["refunds"]))
    assert "notes/fees.md" in absent and "not UTF-8" in binary and "one of: refunds." in foreign


def test_a_pinned_version_gives_its_own_file(use):
    skill = add_skill(files=FILES)
    editing.edit(skill, {"files": {}}, AUTHOR)
    assert use(read("notes/fees.md"), skills=["refunds@1"]) == ["No fee in Tromsø."]


def test_a_long_file_is_read_in_parts(use, configure):
    configure(SOTTO_TOOL_RESULT_CHARACTERS=1000)
    add_skill(files={"long.md": b"a" * 900 + b"b" * 500})
    (first,) = use(read("long.md"), skills=["refunds"])
    assert first.startswith("a" * 900 + "\n[") and first.endswith("start=900.]")
    assert use(read("long.md", start=900), skills=["refunds"]) == ["b" * 500]


def test_a_near_miss_is_loaded_by_name_and_no_other_skill_is(use, upstream):
    add_near_miss()
    add_skill()
    loads = [call("load_skill", name, name=name) for name in ("shipping", "refunds")]
    loaded, other, file = use(*loads, read("notes/fees.md", "shipping"), text=NEARLY)
    assert "Rules of shipping." in loaded and "Rules of" not in str(upstream.bodies[0])
    assert "is not one of" in error_in(other) and file == "No fee in Tromsø."


def test_a_skill_kept_for_other_keys_is_no_near_miss(offer, new_client):
    Model.objects.create(name="agent", skill_tools=True)
    owner = new_client("owner")
    add_near_miss(only_keys=[ApiKey.objects.get(name="owner").pk])
    assert (offer(NEARLY, model="agent"), len(offer(NEARLY, model="agent", client=owner))) == (
        [],
        2,
    )


def test_the_starter_skill_brings_the_memory_tools_once_the_admin_turns_them_on(
    admin_client, new_upstream, offer
):
    import_skills_dir()
    request = "Remember that I prefer aisle seats"
    assert offer(request) == []
    admin_client.post("/admin/sotto_app/memory/", {"url": new_upstream().origin})
    assert len(offer(request)) == 5
    assert admin_client.get("/admin/sotto_app/tool/").text.count("skill memory") == 5
