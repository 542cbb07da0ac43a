"""An MCP server with a tool, a prompt and a resource."""

import json
import sys

ANSWERS = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}, "prompts": {}, "resources": {}},
        "serverInfo": {"name": "notes", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "find", "description": "Finds a note.", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "Found."}]},
    "prompts/list": {"prompts": [{"name": "digest"}]},
    "prompts/get": {"messages": [{"role": "user", "content": {"type": "text", "text": "Sum up my notes."}}]},
    "resources/list": {"resources": [{"uri": "note://first", "name": "first"}]},
    "resources/read": {"contents": [{"uri": "note://first", "text": "The first note."}]},
}

if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" not in request:
            continue
        if request["method"] in ANSWERS:
            answer = {"result": ANSWERS[request["method"]]}
        else:
            answer = {"error": {"code": -32601, "message": "No such method"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
