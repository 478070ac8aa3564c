"""Starts `reach mcp` with an empty environment, and uses the tools that stdin lists. Usage: REACH DATA_DIR"""

import asyncio
import json
import sys

from mcp import Client, StdioServerParameters


async def main(reach, data_dir):
    server = StdioServerParameters(command="env", args=["-i", reach, "mcp", "--data-dir", data_dir])
    async with Client(server) as client:
        results = [await client.call_tool(tool, arguments) for tool, arguments in json.load(sys.stdin)]
    print(json.dumps([json.loads(result.content[0].text) for result in results]))


asyncio.run(main(*sys.argv[1:]))
