from tests.support.servers import PASSWORD


def sign_in(page, url, username="admin", password=PASSWORD):
    page.goto(f"{url}/admin/login/?next=/admin/")
    page.fill("[name=username]", username)
    page.fill("[name=password]", password)
    page.click("[type=submit]")
    page.wait_for_url(f"{url}/admin/")
