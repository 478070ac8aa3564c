"""LangChain and LangGraph, with the real libraries and a scripted model."""

import asyncio
import json
import re
import runpy
import struct
import sys
import zlib
from typing import Any, TypedDict

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.graph import START, StateGraph
from reach_client import Agent, current_call
from reach_client.langchain import capability_tools, mesh_tools
from reach_client.langgraph import capability_node
from support import ROOT, answering, unique

EXAMPLE = ROOT / "examples/langchain"


class ScriptedModel(BaseChatModel):
    """Its script is a generator that is sent each observation, and yields the next message."""

    script: Any
    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        assert all(convert_to_openai_tool(tool)["function"]["parameters"]["properties"] for tool in tools)
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        observation = messages[-1] if messages[-1].type == "tool" else None
        return ChatResult(generations=[ChatGeneration(message=self.script.send(observation))])


def tool_call(tool, /, **arguments):
    return {"type": "tool_call", "id": unique("call"), "name": tool, "args": arguments}


def use(tool, /, **arguments):
    return AIMessage("", tool_calls=[tool_call(tool, **arguments)])


@pytest.fixture(params=["sync", "async"])
def invoke(request):
    if request.param == "sync":
        return lambda runnable, given: runnable.invoke(given)
    return lambda runnable, given: asyncio.run(runnable.ainvoke(given))


def test_the_analyst_finds_the_chart_agent_corrects_a_mistake_and_gets_a_png(mesh, monkeypatch, tmp_path):
    def script():
        found = yield use("find_capabilities", query="draw a chart")
        [offer] = json.loads(found.content)
        [field] = offer["input_schema"]["required"]
        refusal = yield use("call_capability", capability=offer["name"], payload={field: "3, 5, 10"})
        assert (refusal.status, json.loads(refusal.content)["error"]) == ("error", "payload_invalid")
        drawn = yield use("call_capability", capability=offer["name"], payload={field: [3, 5, 10]})
        yield AIMessage(drawn.content)

    mesh.reach("run", EXAMPLE / "chart_agent.yaml", "--", sys.executable, EXAMPLE / "chart_agent.py")
    mesh.until_live("chart-agent")
    monkeypatch.setenv("REACH_URL", mesh.url)
    analyse = runpy.run_path(str(EXAMPLE / "analyst.py"))["analyse"]

    answer = analyse(ScriptedModel(script=script()), "Chart our sales: 3, 5, 10.", tmp_path / "chart.png")

    image = (tmp_path / "chart.png").read_bytes()
    assert answer.startswith(f"chart-agent returned {len(image)} bytes of image/png")
    assert (image[:8], struct.unpack(">II", image[16:24])) == (b"\x89PNG\r\n\x1a\n", (160, 200))
    assert zlib.decompress(image[41:-16]).count(bytes([31, 119, 180])) == 40 * (60 + 100 + 200)
    assert not [file for file in EXAMPLE.glob("*.*") if re.search(r"://|localhost|127\.0", file.read_text())]


def test_each_capability_is_a_tool_with_its_schema(mesh, operator, start, invoke):
    agent = Agent(tag := unique("kit"), url=mesh.url, tags=[tag])

    @agent.capability(name=f"{tag}_a")
    def scale(config: int, self: int = 2) -> int:
        """Scales a number."""
        return config * self

    @agent.capability(name=f"{tag}.a")
    def measure(body: bytes) -> str:
        return f"{body.decode()} 字"

    start(agent)
    tools = {tool.name: tool for tool in capability_tools(tag=tag, client=operator)}
    typed = tools.pop(f"{tag}_a")
    [untyped] = tools.values()

    shown = convert_to_openai_tool(typed)["function"]
    assert (shown["description"], shown["parameters"]["required"]) == ("Scales a number.", ["config"])
    assert invoke(typed, {"config": 10**30, "self": 3}) == str(3 * 10**30)
    assert re.fullmatch(r"\w+", untyped.name)
    assert invoke(untyped, {"payload": [1]}) == "[1] 字"
    refusal = invoke(typed, tool_call(typed.name, config="ten"))
    assert (refusal.status, "Correct the arguments" in refusal.content) == ("error", True)


def test_a_models_mistakes_are_observations(operator, invoke):
    find, call = mesh_tools(client=operator)

    assert "Try other words" in invoke(find, {"query": "xylophones"})
    assert "capability as a string" in invoke(call, {"payload": {}})
    assert json.loads(invoke(call, {"capability": "juggle"}))["error"] == "no_provider"


def test_a_node_sets_the_reply_or_the_error_and_stays_on_the_chain(operator, offer, invoke):
    class State(TypedDict, total=False):
        n: Any
        reply: Any
        error: Any

    def double(n: int):
        return [2 * n, current_call().chain]

    inner = offer(double)
    builder = StateGraph(State).add_node("double", capability_node(inner, lambda state: {"n": state["n"]}))
    graph = builder.add_edge(START, "double").compile()
    outer = offer(lambda n: invoke(graph, {"n": n}))

    assert operator.call(outer, {"n": 2}) == {"n": 2, "reply": [4, [outer, inner]], "error": None}
    assert operator.call(outer, {"n": "two"})["error"]["error"] == "payload_invalid"


def test_a_tool_is_described_and_served_by_a_protected_provider_or_by_those_named(mesh, operator, start, invoke):
    name = unique("sign")
    for agent_id, has_token in [(f"{name}-a", False), (f"{name}-b", True), (f"{name}-c", True)]:
        agent = Agent(agent_id, url=mesh.url, token=mesh.token(agent_id) if has_token else None)
        agent.capability(answering(agent_id), name=name, description=agent_id)
        start(agent)

    [tool] = capability_tools(name, client=operator)
    [by_words] = [each for each in capability_tools(q=f"{name}-a", client=operator) if each.name == name]
    [limited] = capability_tools(name, client=operator, options={"providers": [f"{name}-c*"]})

    assert {tool.description, by_words.description, *(invoke(tool, {}) for _ in range(10))} <= {
        f"{name}-b",
        f"{name}-c",
    }
    assert {limited.description, *(invoke(limited, {}) for _ in range(10))} == {f"{name}-c"}
