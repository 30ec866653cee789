"""A stored response: as it stands, or as a stream made from its committed steps."""

from contextlib import aclosing
from dataclasses import dataclass

from sotto_app.api.openai.replies import Frames
from sotto_app.api.openai.responses import ids, resource
from sotto_app.api.openai.responses.events import EventWriter
from sotto_app.api.openai.responses.items import StepItems, stored_items
from sotto_app.core.errors import RequestError, SottoError
from sotto_app.core.messages import Json
from sotto_app.models import Run
from sotto_app.services import database
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.runs import responses
from sotto_app.services.runs.following import follow
from sotto_app.services.runs.stored import StoredRun


@dataclass(frozen=True, slots=True)
class StoredResponse:
    stored: StoredRun
    head: Json
    caller: Caller

    @classmethod
    def find(cls, id: str, caller: Caller) -> "StoredResponse":
        """Queries the database. Another key's response is as absent as one that never was."""
        run_id = ids.run_of_response(id)
        stored = responses.find([run_id], caller).get(run_id) if run_id else None
        if stored is None:
            message = f"The response '{id[:100]}' was not found."
            raise RequestError(message, 404, code="response_not_found")
        head = resource.begun(stored.run, stored.plan, responses.instructions_of(stored.run))
        return cls(stored, head, caller)

    def as_json(self) -> Json:
        run, output = self.stored.run, stored_items(self.stored, self.caller)
        if self.stored.has_ended and (outcome := self.stored.outcome()):
            ended_at = run.created_at.timestamp() + (run.duration_ms or 0) / 1000
            return resource.ended(self.head, output, outcome, ended_at)
        is_new = run.status == Run.Status.QUEUED and not self.stored.steps
        return self.head | {"status": "queued" if is_new else "in_progress", "output": output}

    async def frames(self, starting_after: int = -1) -> Frames:
        """The events depend on the steps alone, so every process numbers them alike."""
        writer, progress = EventWriter(starting_after), StepItems(self.stored, self.caller)
        writer.start(self.head)
        yield writer.take() or b": resumed\n\n"  # The client waits for the status line.
        try:
            async with aclosing(follow(self.stored.run.id)) as changes:
                async for change in changes:
                    for item in progress.of(change.steps):
                        writer.whole(item)
                    yield writer.take()
            final = await database.in_thread(self.find, self.head["id"], self.caller)
        except SottoError as error:
            writer.interrupt(error.problem)
        else:
            response = final.as_json()
            for item in response["output"][len(writer.output) :]:
                writer.whole(item)
            writer.finish(response)
        yield writer.take()
