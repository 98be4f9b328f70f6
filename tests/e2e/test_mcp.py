"""`forkyard mcp`, driven by the official Python client, which checks results by their schemas."""

import asyncio
import base64
import json
import socket
from contextlib import asynccontextmanager

from mcp import Client, StdioServerParameters

TOOLS = "create fork kill list read rollback run snapshot undo write"


class Tools:
    def __init__(self, client):
        self.client = client

    async def __call__(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    async def error(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error
        return result.content[0].text

    async def kind(self, tool, **arguments):
        return json.loads(await self.error(tool, **arguments))["kind"]

    async def stdout(self, sandbox, command):
        return (await self("run", sandbox=sandbox, command=command))["stdout"]


@asynccontextmanager
async def serving(binary, url, key):
    env = {"FORKYARD_URL": url, "FORKYARD_API_KEY": key}
    async with Client(StdioServerParameters(command=str(binary), args=["mcp"], env=env)) as client:
        yield Tools(client)


def session(region, scenario):
    async def run():
        url, key = region.env["FORKYARD_URL"], region.env["FORKYARD_API_KEY"]
        async with serving(region.binary, url, key) as tools:
            await scenario(tools, (await tools("create", env={"WHO": "model"}))["sandbox"])

    asyncio.run(run())


def test_commands_and_files_come_back_bounded(region):
    async def scenario(tools, sandbox):
        ran = await tools("run", sandbox=sandbox, command="echo $WHO; echo no >&2; exit 3")
        assert (ran["exitCode"], ran["stdout"], ran["stderr"]) == (3, "model\n", "no\n")
        ran = await tools("run", sandbox=sandbox, command="sleep 600", timeoutSeconds=1)
        assert (ran["exitCode"], ran["timedOut"]) == (None, True)
        ran = await tools("run", sandbox=sandbox, command="seq 100000")
        assert ran["stdout"].startswith("1\n2\n") and ran["stdout"].endswith("\n100000\n")
        assert len(ran["stdout"]) < 17_000 and ran["omittedBytes"] == 588_895 - 16_384

        text, pages, offset = "a" + "é" * 40_000, [], 0
        await tools("write", sandbox=sandbox, path="new/text", content=text)
        while offset is not None:
            page = await tools("read", sandbox=sandbox, path="new/text", offset=offset)
            pages.append(page["content"])
            offset = page["nextOffset"]
        assert ("".join(pages), len(pages)) == (text, 3)
        binary = {"content": base64.b64encode(bytes(range(256))).decode(), "encoding": "base64"}
        assert await tools("write", sandbox=sandbox, path="bytes", **binary) == {"bytes": 256}
        assert await tools("read", sandbox=sandbox, path="bytes") == binary | {"nextOffset": None}

        assert await tools.kind("read", sandbox=sandbox, path="missing") == "request"
        assert await tools.kind("run", sandbox=sandbox, command="ls", cwd="missing") == "request"
        assert await tools.kind("fork", sandbox=sandbox, count=1000) == "capacity"
        assert "`timeout`" in await tools.error("run", sandbox=sandbox, command="ls", timeout=5)

        call = asyncio.create_task(tools.stdout(sandbox, "(trap '' TERM; sleep 601); echo"))
        while not await tools.stdout(sandbox, "pgrep -xf 'sleep 601'"):
            assert not call.done()
        call.cancel()
        gone = "while pgrep -xf 'sleep 601'; do :; done >/dev/null; echo gone"
        assert await tools.stdout(sandbox, gone) == "gone\n"

    session(region, scenario)


def test_state_is_saved_forked_and_taken_back(region):
    async def scenario(tools, sandbox):
        await tools("write", sandbox=sandbox, path="note", content="one")
        snapshot = (await tools("snapshot", sandbox=sandbox))["snapshot"]
        await tools.stdout(sandbox, "printf two >note")
        await tools.stdout(sandbox, "rm note")
        assert await tools("undo", sandbox=sandbox) == {"undone": "rm note"}
        [child] = (await tools("fork", sandbox=sandbox))["sandboxes"]
        await tools("rollback", sandbox=sandbox, snapshot=snapshot)
        assert [await tools.stdout(one, "cat note") for one in (sandbox, child)] == ["one", "two"]

        region.api("POST", f"/sandboxes/{child}/pause").raise_for_status()
        listed = {one["sandbox"]: one for one in (await tools("list"))["sandboxes"]}
        assert (listed[child]["state"], listed[child]["parent"]) == ("paused", sandbox)
        assert (await tools("read", sandbox=child, path="note"))["content"] == "two"

        # A template has no policy for its children to inherit.
        [fresh] = (await tools("fork", snapshot="base", no_egress=True))["sandboxes"]
        detail = region.api("GET", f"/sandboxes/{fresh}").json()
        assert detail["lifecycle"]["onTimeout"] == "pause" and not detail["allowInternetAccess"]
        await tools.stdout(fresh, "true")
        assert await tools("undo", sandbox=fresh) == {"undone": "true"}

        assert await tools("kill", sandbox=sandbox, tree=True) == {"killed": 2}
        assert await tools.kind("run", sandbox=child, command="true") == "request"
        region.api("DELETE", f"/templates/{snapshot}").raise_for_status()

    session(region, scenario)


def test_without_a_gateway_the_tools_are_listed_and_fail_as_infrastructure(binary):
    async def run(port):
        async with serving(binary, f"http://127.0.0.1:{port}", "key") as tools:
            listed = (await tools.client.list_tools()).tools
            assert sorted(tool.name for tool in listed) == TOOLS.split()
            assert all(tool.description and tool.output_schema for tool in listed)
            assert await tools.kind("run", sandbox="abc", command="true") == "infrastructure"

    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        asyncio.run(run(not_listening.getsockname()[1]))
