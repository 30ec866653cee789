import re
import threading
from datetime import timedelta
from uuid import uuid4

from django.utils import timezone
from playwright.sync_api import expect

from sotto_app.models import ApiKey, FormSubmission, Run, Tool
from tests.support.environment import eventually
from tests.support.tools import add_tool
from tests.support.upstream import Say

RUNS = "/admin/sotto_app/run/"


def open_form(client, url, **fields):
    token = re.search(r'name="csrfmiddlewaretoken" value="(.*?)"', client.get(url).text)[1]
    return fields | {"csrfmiddlewaretoken": token}


def test_a_form_that_is_sent_twice_acts_once_and_a_new_page_acts_again(sotto, reviewer):
    url = f"{RUNS}{sotto.chat().run_id}/fork/"
    form = open_form(reviewer, url, model="scripted")
    first, second = reviewer.post(url, form), reviewer.post(url, form)
    assert first["Location"] == second["Location"]
    assert Run.objects.filter(origin="fork").count() == 1
    assert "took effect once" in reviewer.get(second["Location"]).text
    reviewer.post(url, open_form(reviewer, url, model="scripted"))
    assert Run.objects.filter(origin="fork").count() == 2


def test_a_repeat_shows_the_one_new_key_whose_secret_is_not_stored(member):
    operator, url = member("Operator"), "/admin/sotto_app/apikey/add/"
    form = open_form(operator, url, name="app")
    first, second = operator.post(url, form), operator.post(url, form)
    secret = re.search(re.escape(ApiKey.objects.get().prefix) + r"[\w-]{20,}", second.text)[0]
    assert secret in first.text
    assert secret not in str(list(FormSubmission.objects.values()))


def test_a_form_whose_first_sending_never_ended_is_not_repeated(sotto, reviewer):
    url = f"{RUNS}{sotto.chat().run_id}/fork/"
    form = open_form(reviewer, url, model="scripted")
    reviewer.post(url, form)
    FormSubmission.objects.update(sealed_reply="", created_at=timezone.now() - timedelta(hours=1))
    assert "was sent already" in reviewer.post(url, form).text
    assert Run.objects.filter(origin="fork").count() == 1


def test_a_second_click_during_a_slow_call_shows_the_one_result(
    sotto, server, admin_page, new_upstream
):
    add_tool(sotto, tool := new_upstream())
    tool.will(Say("RECEIPT", hold=(answered := threading.Event())))
    admin_page.goto(f"{server}/admin/sotto_app/tool/{Tool.objects.get(name='look').pk}/try/")
    clicks = "button => [0, 700].forEach((wait) => setTimeout(() => button.click(), wait))"
    sent = []
    admin_page.on("request", lambda request: sent.append(request.method))
    release = threading.Timer(2, answered.set)
    admin_page.get_by_role("button", name="Call the tool").evaluate(clicks)
    eventually(lambda: tool.seen)
    release.start()
    expect(admin_page.locator("#content")).to_contain_text("RECEIPT", timeout=30_000)
    assert (sent.count("POST"), len(tool.seen)) == (2, 1)


def test_a_forbidden_page_and_a_deleted_run_explain_and_lead_on(reviewer):
    for url, status, words in [
        ("/admin/sotto_app/apikey/", 403, "Ask an administrator"),
        (f"{RUNS}{uuid4()}/", 404, "has been deleted"),
    ]:
        page = reviewer.get(url)
        assert page.status_code == status and words in page.text and f'href="{RUNS}"' in page.text


def test_an_action_after_an_expired_login_leads_back_to_its_page(sotto, reviewer, admin_user):
    page, key = f"{RUNS}{sotto.chat().run_id}/", ApiKey.objects.get().pk
    reviewer.logout()
    sign_in = reviewer.post(f"{page}decide/")["Location"]
    reviewer.force_login(admin_user)
    back = reviewer.get(sign_in.partition("?next=")[2], follow=True)
    assert back.request["PATH_INFO"] == page and "Nothing was done" in back.text
    back = reviewer.get(f"/admin/sotto_app/apikey/{key}/revoke/", follow=True)
    assert back.request["PATH_INFO"] == f"/admin/sotto_app/apikey/{key}/change/"


def test_a_form_from_before_signing_in_again_is_explained(sotto, reviewer):
    url = f"{RUNS}{sotto.chat().run_id}/fork/"
    form = open_form(reviewer, url, model="scripted")
    reviewer.handler.enforce_csrf_checks = True
    reviewer.cookies["csrftoken"] = "a" * 32
    page = reviewer.post(url, form)
    assert page.status_code == 403 and "This form has expired" in page.text
    assert Run.objects.count() == 1
