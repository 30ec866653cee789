import re

import pytest
from django.contrib.auth.models import Permission
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client

from sotto_app.models import Skill

LIST = "/admin/sotto_app/skill/"
HAIKU = {"name": "haiku", "description": "Write haiku poems about seasons.", "body": "Count."}


class Person(Client):
    def open(self, name="haiku", query=""):
        url = f"{LIST}{Skill.objects.get(name=name).pk}/change/" if name else f"{LIST}add/"
        return self.visit(url + query)

    def visit(self, url):
        return Page(self, self.get(url, follow=True))

    def add(self, **fields):
        return self.open(None).publish(**HAIKU | fields)

    def import_files(self, data, *, state=None):
        """Preview an import, or with the preview's `state` confirm it."""
        fields = {"preview": "yes"} if state is None else {"state": state}
        fields["file"] = SimpleUploadedFile("skills", data)
        return Page(self, self.post(f"{LIST}import/", fields, follow=True))


class Page:
    """A page as a browser holds it, however much has changed on the server since."""

    def __init__(self, person, response):
        assert response.status_code == 200
        self.person, self.text, self.context = person, response.text, response.context
        self.path = response.request["PATH_INFO"]
        self.hidden = dict(re.findall(r'type="hidden" name="([\w-]+)" value="(.*?)"', self.text))
        self.hidden.pop("csrfmiddlewaretoken", None)  # With it, a repeat never reaches the view.
        self.is_editor = 'id="skill_form"' in self.text
        self.is_review = 'name="publish"' in self.text
        skill = self.context.get("original")
        self.url = f"{LIST}{skill.pk}/" if skill else LIST
        self.action = f"{self.url}{'change' if skill else 'add'}/"
        if self.is_editor:
            own = {k: v for k, v in self.hidden.items() if k in ("based_on", "editing", "undelete")}
            self.fields = {f.name: f.value() for f in self.context["form"] if f.value()} | own

    def post(self, url, fields):
        return Page(self.person, self.person.post(url, fields, follow=True))

    def save(self, **changes):
        return self.post(self.action, self.fields | changes | {"_save": ""})

    def review(self, **changes):
        return self.post(self.action, self.fields | changes | {"_publish": ""})

    def confirm(self):
        return self.post(self.path, self.hidden)

    def publish(self, **changes):
        page = self.review(**changes)
        return page.confirm() if page.is_review else page

    def press(self, action):
        """Send one of the page's small forms, such as `discard`."""
        assert f"{self.url}{action}/" in self.text
        return self.post(f"{self.url}{action}/", self.hidden)

    def ask_to_delete(self):
        return self.person.visit(re.search(r'deletelink" href="(.*?)"', self.text)[1])

    def try_request(self, text, **changes):
        return self.person.post(f"{self.url}try/", self.fields | changes | {"text": text}).text


@pytest.fixture
def person(transactional_db, django_user_model):
    def make(name, *actions):
        user = django_user_model.objects.create_user(name, is_staff=True)
        codes = [f"{action}_skill" for action in actions]
        user.user_permissions.set(Permission.objects.filter(codename__in=codes))
        client = Person()
        client.force_login(user)
        return client

    return make


@pytest.fixture
def ann(person):
    return person("ann", "view", "add", "change", "delete")


@pytest.fixture
def bob(person):
    return person("bob", "view", "add", "change", "delete")
