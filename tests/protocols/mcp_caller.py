"""Calling the mesh with the MCP SDK."""

import json

import httpx2
from conftest import REACH
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client


def on_stdio(mesh, *flags, mode="auto", **variables):
    server = StdioServerParameters(command=REACH, args=["mcp", *flags], env={**mesh.environment, **variables})
    return Client(server, mode=mode)


def connect(mesh, transport, token, mode="auto"):
    if transport == "stdio":
        return on_stdio(mesh, mode=mode, REACH_TOKEN=token)
    http = mesh.http(token, httpx2.AsyncClient)
    return Client(streamable_http_client(f"{mesh.url}/mcp", http_client=http), mode=mode)


async def use(client, tool, is_error=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == is_error, result
    return result.content[0].text if tool == "job_logs" else json.loads(result.content[0].text)
