"""The ASGI application: model traffic goes to the lean handler, and all else to stock Django."""

import os

from django.core.asgi import get_asgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "sotto_site.settings")
_django = get_asgi_application()

from sotto_app.api.gateway import Gateway  # noqa: E402  It needs Django to be set up.

application = Gateway(_django)
