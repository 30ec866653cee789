def test_a_run_has_the_fixed_fields(sotto):
    run = sotto.get(f"/api/runs/{sotto.chat().run_id}/").json()
    assert (run["status"], run["strategy"], run["skills"]) == ("completed", "prompted", [])
    assert run["usage"]["total_tokens"] == 27
    assert [(step["position"], step["type"], step["text"]) for step in run["steps"]] == [
        (0, "model_call", ""),
        (1, "thinking", "Let me see."),
        (2, "answer", "The answer is four."),
    ]


def test_an_ordinary_key_sees_only_its_own_runs(sotto, new_client):
    client = new_client()
    own, other = client.chat().run_id, sotto.chat().run_id
    assert [run["id"] for run in client.get("/api/runs/").json()["results"]] == [own]
    assert client.get(f"/api/runs/{other}/").status_code == 404
    assert [run["id"] for run in sotto.get("/api/runs/").json()["results"]] == [other, own]
