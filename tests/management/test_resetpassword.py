"""The administrator's first password, and resetting it."""

from io import StringIO

from django.contrib.auth import authenticate
from django.contrib.auth.models import User
from django.core.management import call_command

from sotto_app.services.operations.first_start import ensure_access


def test_a_changed_password_survives_a_restart_until_it_is_reset(db, settings, caplog):
    settings.SOTTO_ADMIN_PASSWORD = "from the environment"
    ensure_access()
    admin = authenticate(username="admin", password="from the environment")
    admin.set_password("chosen later")
    admin.save()
    ensure_access()
    assert authenticate(username="admin", password="chosen later")
    assert "sotto resetpassword" in caplog.text

    call_command("resetpassword", stdout=(output := StringIO()))
    assert authenticate(username="admin", password="from the environment")
    assert "from the environment" not in output.getvalue()


def test_a_removed_administrator_comes_back_only_by_the_command(db, settings):
    User.objects.create_superuser("owner")
    settings.SOTTO_ADMIN_PASSWORD = "from the environment"
    ensure_access()
    assert not User.objects.filter(username="admin").exists()

    settings.SOTTO_ADMIN_PASSWORD = ""
    call_command("resetpassword", stdout=(output := StringIO()))
    assert authenticate(username="admin", password=output.getvalue().split()[-1]).is_superuser
