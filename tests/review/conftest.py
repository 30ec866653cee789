import re

import pytest
from django.contrib.auth.models import Group
from django.test import Client


@pytest.fixture
def member(server, django_user_model):
    """Makes a client that is signed in to the admin as a member of a ready-made group."""

    def sign_in(group):
        user = django_user_model.objects.create_user(group, is_staff=True)
        user.groups.add(Group.objects.get(name=group))
        client = Client(headers={"Host": "localhost"})
        client.force_login(user)
        return client

    return sign_in


@pytest.fixture
def reviewer(member):
    return member("Reviewer")


@pytest.fixture
def found(sotto, reviewer):
    """The ids of the runs that a filter finds, on which the list and the API must agree."""

    def find(**filters):
        page = reviewer.get("/admin/sotto_app/run/", filters).text
        ids = [run["id"] for run in sotto.get("/api/runs/", params=filters).json()["results"]]
        assert re.findall(r'href="([0-9a-f-]{36})/', page) == ids
        return ids

    return find
