import io

import pytest
from django.core.management import CommandError, call_command

from sotto_app.models import ApiKey
from tests.support.client import Client


def keys(*arguments):
    out = io.StringIO()
    call_command("keys", *arguments, stdout=out, stderr=io.StringIO())
    return out.getvalue().strip()


def test_create_prints_only_the_key_which_works_until_it_is_revoked(server):
    secret = keys("create", "shop", "--models", "small, scrip*", "--expires", "2999-01-31")
    with Client(server, secret) as client:
        assert [client.chat(model=name).status for name in ("scripted", "big")] == [200, 403]
        keys("revoke", ApiKey.objects.get(name="shop", is_admin=False).pk)
        assert client.chat().status == 401
    assert "revoked" in keys("list") and secret not in keys("list")


def test_the_flags_set_their_fields(transactional_db):
    keys("create", "--name=shop", "--admin", "--hide-reasoning", "--keep-no-text")
    assert ApiKey.objects.get(name="shop", is_admin=True, hide_reasoning=True, keep_no_text=True)


@pytest.mark.parametrize(
    "wrong", ["--monthly-budget=nan", "--requests-per-minute=0", "--expires=soon", "--models="]
)
def test_a_wrong_option_makes_no_key(transactional_db, wrong):
    with pytest.raises(CommandError):
        keys("create", "shop", wrong)
    assert not ApiKey.objects.exists()
