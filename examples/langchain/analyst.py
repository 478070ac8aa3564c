"""A LangChain analyst that finds out for itself who can draw a chart, and saves the image.

python3 examples/langchain/analyst.py PROVIDER:MODEL "Chart our sales: 3, 5, 10." chart.png
"""

import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from reach_client.langchain import mesh_tools
from reach_client.types import RawReply

PROMPT = "You are a data analyst. Other agents can do what you cannot: find them, and call them."


def analyse(model: BaseChatModel, question: str, chart: Path) -> str:
    analyst = create_agent(model, mesh_tools(), system_prompt=PROMPT)
    messages = analyst.invoke({"messages": [{"role": "user", "content": question}]})["messages"]
    for message in messages:
        reply = getattr(message, "artifact", None)
        if isinstance(reply, RawReply) and reply.content_type == "image/png":
            chart.write_bytes(reply.body)
    return str(messages[-1].text)


if __name__ == "__main__":
    model_name, question, chart = sys.argv[1:]
    print(analyse(init_chat_model(model_name), question, Path(chart)))
