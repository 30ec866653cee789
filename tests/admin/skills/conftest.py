import pytest
from django.contrib.auth.models import Permission
from django.test import Client

from sotto_app.models import Skill

LIST = "/admin/sotto_app/skill/"
HAIKU = {"name": "haiku", "description": "Write haiku poems about seasons.", "body": "Count."}


class Person(Client):
    def open(self, name="haiku"):
        """The editor's fields, as a browser would send them back."""
        url = f"{LIST}{Skill.objects.get(name=name).pk}/change/" if name else f"{LIST}add/"
        return Editor(self, self.get(url))

    def add(self, **fields):
        return self.open(None).save(**HAIKU | fields)


class Editor:
    def __init__(self, person, response):
        self.person, self.text = person, response.text
        skill, form = response.context["original"], response.context["form"]
        self.url = f"{LIST}{skill.pk}/" if skill else LIST
        self.action = f"{self.url}{'change' if skill else 'add'}/"
        self.fields = {field.name: field.value() for field in form if field.value()}
        self.fields["based_on"] = response.context["base"].pk or ""

    def save(self, button="_continue", **changes):
        fields = self.fields | changes | {button: ""}
        return Editor(self.person, self.person.post(self.action, fields, follow=True))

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
