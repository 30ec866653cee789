from tests.support.servers import PASSWORD


def sign_in(page, url, username="admin", password=PASSWORD):
    page.goto(f"{url}/admin/login/?next=/admin/")
    page.fill("[name=username]", username)
    page.fill("[name=password]", password)
    page.click("[type=submit]")
    page.wait_for_url(f"{url}/admin/")


def post_sign_in(client, username="admin", password=PASSWORD, **headers):
    """Submit the sign-in form with an HTTP client that keeps cookies, and return the response."""
    client.get("/admin/login/")
    form = {"username": username, "password": password, "next": "/admin/"}
    form["csrfmiddlewaretoken"] = client.cookies["csrftoken"]
    return client.post("/admin/login/", data=form, headers=headers)
