from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from sotto_app.models import Evaluation, Model, Rating, TestSet
from tests.support.client import user
from tests.support.tools import add_tool, results
from tests.support.upstream import Say, call, refuse


def test_a_regression_exits_with_1_where_no_server_has_ever_run(site, upstream):
    rows = "".join(f"Café {n},yes\n" for n in range(8))
    (site.folder / "cases.csv").write_text(f"input,expected\n{rows}")
    upstream.script = lambda body: Say("yes" if body["model"] == "old" else "no")
    site.variables |= {"UPSTREAM_BASE_URL": upstream.url, "PYTHONIOENCODING": "ascii"}
    ended = site.run("eval", "cases.csv", "--model", "old", "new")
    assert ended.returncode == 1, ended.stderr
    for line in ("A  8/8", "B  0/8", "B is worse than A.", "Cases that flipped: 8", "100% |"):
        assert line in ended.stdout


@pytest.fixture
def sotto_eval(server, configure, tmp_path):
    """Runs the command on a set named "stored", and gives its exit code and output."""
    configure(SKILLS_DIR=tmp_path)
    TestSet.objects.create(name="stored").cases.create(messages=[user("Sum?")], expected="four")

    def run(*arguments):
        output = StringIO()
        try:
            call_command("eval", *arguments, "--model", "scripted", stdout=output)
        except CommandError as error:
            return error.returncode, f"{output.getvalue()}{error}"
        return 0, output.getvalue()

    return run


def test_a_difference_within_noise_exits_with_0(sotto_eval, upstream):
    upstream.will(Say("four"), Say("five"))
    code, output = sotto_eval("stored", "--plain", "--concurrency", "1")
    assert (code, "within noise" in output) == (0, True)


def test_one_case_is_not_called_cases(sotto_eval):
    output = sotto_eval("stored", "--plain")[1]
    assert "stored, 1 case\n" in output and "on 1 paired case:" in output


def test_cases_that_the_cap_left_out_exit_with_2(sotto_eval, upstream):
    Model.objects.create(name="scripted", input_price=1)
    code, output = sotto_eval("stored", "--spending-cap", "0")
    assert (code, "Not run: 1 of 1 case," in output, upstream.seen) == (2, True, [])


def test_a_rate_below_the_least_exits_with_1(sotto_eval, upstream):
    upstream.will(Say("four"), Say("five"))
    assert [sotto_eval("stored", "--min-rate", "100")[0] for _ in range(2)] == [0, 1]


def test_runs_that_fail_exit_with_2_and_cannot_steer_the_terminal(sotto_eval, upstream):
    upstream.will(refuse("Gone\x1b[2J"))
    code, output = sotto_eval("stored")
    assert (code, "Gone" in output, "\x1b" in output) == (2, True, False)


def test_an_unknown_set_exits_with_2(sotto_eval):
    assert sotto_eval("absent") == (2, "There is no file or test set named 'absent'.")


@pytest.mark.parametrize(("format", "count"), [("jsonl", 3), ("csv", 3), ("chat", 4)])
def test_exported_runs_are_a_test_set(
    sotto, sotto_eval, upstream, new_upstream, tmp_path, format, count
):
    def answer(body):
        asked = str(body["messages"])
        if "Fail" in asked:
            return refuse("No.")
        if "Look" in asked and body.get("tools") and not results(body):
            return Say(tool_calls=[call("look")])
        return Say("-4" if "Subtract" in asked else "Lima")

    upstream.script = answer
    add_tool(sotto, new_upstream())
    for question in ("Subtract.", "Capital?", "Fail."):
        sotto.chat(question)
    sotto.chat("Look.", server_tools=["look"])
    Rating.objects.create(run_id=sotto.chat("Rated low.").run_id, score=3)
    call_command("runs", "export", "--format", format, file := tmp_path / "runs")
    code, output = sotto_eval(str(file))
    assert (code, f"{count}/{count}" in output) == (0, True), output
    assert "-4" in [case["expected"] for case in Evaluation.objects.get().cases]
