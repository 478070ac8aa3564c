"""An agent made with the A2A SDK alone. Usage: PORT [no-streaming]"""

import asyncio
import json
import sys
from pathlib import Path

import uvicorn
from a2a.helpers import new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from google.protobuf.json_format import MessageToDict
from starlette.applications import Starlette


class Travel(AgentExecutor):
    def __init__(self):
        self.heard = []

    def recall(self, context):
        """What was said in this conversation and in the tasks referred to, for whoever asks."""
        tasks = context.message.reference_task_ids
        return [turn for turn in self.heard if turn["context"] == context.context_id or turn["task"] in tasks]

    async def execute(self, context, event_queue):
        said = context.get_user_input()
        if said == "recall":
            return await event_queue.enqueue_event(new_text_message(json.dumps(self.recall(context))))
        self.heard.append({"said": said, "task": context.task_id, "context": context.context_id})
        if said == "hello":
            return await event_queue.enqueue_event(new_text_message("hello yourself"))
        if said == "envelope":
            envelope = {"context": context.context_id, **MessageToDict(context.message.metadata)}
            return await event_queue.enqueue_event(new_text_message(json.dumps(envelope)))
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)

        def saying(text):
            return task.new_agent_message([new_text_part(text)])

        if said.startswith("book"):
            return await task.requires_input(saying("Where to?"))
        if said == "bribe":
            return await task.reject(saying("Certainly not."))
        await task.start_work(saying("Looking."))
        await asyncio.sleep(100 if said == "dawdle" else 0.05)
        await task.add_artifact([new_text_part("Ticket: ")], artifact_id="ticket", name="Your ticket")
        await task.add_artifact(list(context.message.parts), artifact_id="ticket", append=True, last_chunk=True)
        await task.complete()

    async def cancel(self, context, event_queue):
        Path("cancelled").touch()
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


port = int(sys.argv[1])
card = AgentCard(
    name="Travel Desk",
    description="Books trips.",
    version="2.0",
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
    supported_interfaces=[
        AgentInterface(url=f"http://localhost:{port}/rpc", protocol_binding="JSONRPC", protocol_version="1.0")
    ],
    capabilities=AgentCapabilities(streaming="no-streaming" not in sys.argv),
    skills=[AgentSkill(id="book trip", name="Booking", description="Books a trip.", tags=["travel"])],
)
handler = DefaultRequestHandler(Travel(), InMemoryTaskStore(), card)
app = Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/rpc")])
uvicorn.run(app, host="127.0.0.1", port=port, log_level="error", timeout_graceful_shutdown=1)
