import asyncio

import pytest

from sotto_app.core.errors import RequestError
from sotto_app.models import Run
from sotto_app.services.platform import database
from sotto_app.services.runs import background
from sotto_app.services.traces import following
from tests.support.runs import queue, steps
from tests.support.tools import add_tool
from tests.support.upstream import Say, call


async def followed(run_id, position=0):
    return [step async for news in following.follow_run(run_id, position) for step in news.steps]


def test_followers_get_each_step_once_from_wherever_they_start(sotto, upstream, tool, new_worker):
    async def follow_while_it_runs():
        followers = asyncio.gather(*(followed(run_id, position) for position in range(9)))
        await asyncio.sleep(0)
        new_worker()
        return await followers

    add_tool(sotto, tool)
    upstream.will(Say(tool_calls=[call("look")]), Say("Done.", delay=0.2))
    run_id = queue(sotto, server_tools=["look"])
    seen = asyncio.run(follow_while_it_runs())
    assert seen == [steps(run_id)[position:] for position in range(9)]


def test_many_followers_share_one_query(sotto, monkeypatch):
    async def wait_and_cancel():
        followers = [following.follow_run(run_id) for _ in range(50)]
        await asyncio.gather(*map(anext, followers))
        await database.in_thread(background.cancel, run_id)
        monkeypatch.setattr(following, "_load_states", lambda ids: asked.append(ids) or states(ids))
        return await asyncio.gather(*map(anext, followers))

    run_id, asked, states = queue(sotto), [], following._load_states
    assert {news.status for news in asyncio.run(wait_and_cancel())} == {"cancelled"}
    assert asked == [[run_id]]


def test_a_follower_is_told_when_its_run_is_deleted(sotto):
    async def follow_and_delete():
        async for _ in following.follow_run(run_id):
            await database.in_thread(Run.objects.all().delete)

    run_id = queue(sotto)
    with pytest.raises(RequestError, match="no run"):
        asyncio.run(follow_and_delete())
