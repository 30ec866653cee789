from sotto_app.admin.pages import route
from sotto_app.admin.trying import forks, playground

app_name = "trying"
urlpatterns = [
    route("playground/", playground.playground, "playground", "add_run"),
    route("playground/turn/", playground.turn, "turn", "add_run"),
    route("sotto_app/run/<uuid:id>/fork/", forks.fork, "fork", "view_run", "add_run"),
    route("sotto_app/run/<uuid:id>/compare/", forks.compare, "compare", "view_run"),
]
