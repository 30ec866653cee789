import re

from tests.support.environment import ROOT


def normalize(recipe):
    return re.sub(r"\s|export", "", recipe)


def test_the_new_key_page_has_the_manuals_recipes(admin_page, server):
    admin_page.goto(f"{server}/admin/sotto_app/apikey/add/")
    admin_page.fill("[name=name]", "agents")
    admin_page.click("[name=_save]")
    key = admin_page.inner_text("#new-key")
    recipes = admin_page.locator("section:has-text('Coding agents') pre").all_inner_texts()
    manual = (ROOT / "docs/clients.md").read_text().replace("http://127.0.0.1:8088", server)
    manual = normalize(manual.replace("sk-sotto-...", key))
    assert len(recipes) == 3
    for recipe in recipes:
        assert normalize(re.sub(r"\bMODEL\b", "llama3.1", recipe)) in manual
