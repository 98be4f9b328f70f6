"""Every route, with no key, a sibling's token, another team's key, and a key that only reads."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
from e2b import Sandbox, Template

from paths import CHECKOUT
from teams import new_team

# Every crate that adds routes to a gateway.
SOURCES = [CHECKOUT / "crates/gateway/src", CHECKOUT / "crates/console/src"]

# The route needs no key.
OPEN = "open"
# The route names one of a team's things, which must look absent to any other team.
OWNED = "owned"
# The route lists or makes the things of the key's own team.
OWN = "own"
OPERATOR = "operator"
# The route takes a signed token of its own, and no key.
SIGNED = "signed"

SANDBOX = "/sandboxes/{sandboxID}"
PANDA = "/v1/sandboxes/{id}"
TEMPLATE = "/templates/{templateID}"
CONTENT = "/volumecontent/{volumeID}"
FILE = "?path=/etc/hosts"

# The kind of each route, the scope that it needs, and a body or query with which it would succeed.
ROUTES = {
    "GET /health": (OPEN, None, None),
    "GET /openapi.json": (OPEN, None, None),
    "POST /sandboxes": (OWNED, "write", {"templateID": "{snapshot}"}),
    "POST /v2/sandboxes": (OWNED, "write", {"templateID": "{name}"}),
    "GET /sandboxes": (OWN, "read", None),
    "GET /v2/sandboxes": (OWN, "read", None),
    f"GET {SANDBOX}": (OWNED, "read", None),
    f"DELETE {SANDBOX}": (OWNED, "write", None),
    f"PUT {SANDBOX}/autosave": (OWNED, "write", {"everySeconds": 60}),
    f"GET {SANDBOX}/checkpoints": (OWNED, "read", None),
    f"PUT {SANDBOX}/checkpoints": (OWNED, "write", {"keep": 1}),
    f"POST {SANDBOX}/connect": (OWNED, "write", None),
    f"POST /v2{SANDBOX}/connect": (OWNED, "write", None),
    f"POST {SANDBOX}/fork": (OWNED, "write", None),
    f"GET {SANDBOX}/logs": (OWNED, "write", None),
    f"GET {SANDBOX}/memory": (OWNED, "read", None),
    f"GET {SANDBOX}/metrics": (OWNED, "read", None),
    f"PUT {SANDBOX}/network": (OWNED, "write", None),
    f"POST {SANDBOX}/pause": (OWNED, "write", None),
    f"PUT {SANDBOX}/paused-retention": (OWNED, "write", {"pausedRetentionSeconds": 1}),
    f"POST {SANDBOX}/rollback": (OWNED, "write", {"snapshotID": "{snapshot}"}),
    f"POST {SANDBOX}/snapshots": (OWNED, "write", None),
    f"GET {SANDBOX}/story": (OWNED, "write", None),
    f"POST {SANDBOX}/timeout": (OWNED, "write", {"timeout": 1}),
    f"GET {SANDBOX}/tree": (OWNED, "read", None),
    f"DELETE {SANDBOX}/tree": (OWNED, "write", None),
    f"POST {SANDBOX}/undo": (OWNED, "write", None),
    f"GET {SANDBOX}/usage": (OWNED, "read", None),
    "GET /snapshots": (OWN, "read", "?sandboxID={sandboxID}"),
    "POST /snapshots/{snapshot}/fork": (OWNED, "write", None),
    "DELETE /templates/{snapshot}": (OWNED, "write", None),
    "POST /v3/templates": (OWN, "write", {"name": "theirs"}),
    "GET /templates": (OWN, "read", None),
    "GET /v2/templates": (OWN, "read", None),
    f"GET /v2{TEMPLATE}": (OWNED, "read", None),
    f"PATCH /v2{TEMPLATE}": (OPERATOR, "operator", {"public": True}),
    f"POST /v2{TEMPLATE}/builds/{{buildID}}": (OWNED, "write", {"fromTemplate": "base"}),
    f"GET {TEMPLATE}/builds": (OWNED, "read", None),
    f"GET {TEMPLATE}/builds/{{buildID}}/status": (OWNED, "read", None),
    f"GET {TEMPLATE}/files/{{hash}}": (OWNED, "write", None),
    f"GET {TEMPLATE}/tags": (OWNED, "read", None),
    "GET /templates/aliases/{alias}": (OWNED, "read", None),
    "POST /templates/tags": (OWNED, "write", {"target": "{templateID}", "tags": ["theirs"]}),
    "DELETE /templates/tags": (OWNED, "write", {"name": "{templateID}", "tags": ["default"]}),
    "POST /build-bases": (OWN, "write", {"fromTemplate": "base"}),
    "DELETE /build-cache": (OWN, "write", None),
    "PUT /uploads/{ticket}": (SIGNED, None, None),
    "GET /volumes": (OWN, "read", None),
    "POST /volumes": (OWN, "write", {"name": "theirs"}),
    "GET /volumes/{volumeID}": (OWNED, "write", None),
    "DELETE /volumes/{volumeID}": (OWNED, "write", None),
    f"GET {CONTENT}/file": (SIGNED, None, FILE),
    f"PUT {CONTENT}/file": (SIGNED, None, FILE),
    f"GET {CONTENT}/dir": (SIGNED, None, FILE),
    f"POST {CONTENT}/dir": (SIGNED, None, FILE),
    f"GET {CONTENT}/path": (SIGNED, None, FILE),
    f"PATCH {CONTENT}/path": (SIGNED, None, FILE),
    f"DELETE {CONTENT}/path": (SIGNED, None, FILE),
    "GET /tree": (OWN, "read", None),
    "GET /events": (OWN, "read", "?after=0"),
    "GET /usage": (OWN, "read", None),
    "GET /team": (OWN, "read", None),
    "GET /teams": (OWN, "read", None),
    "GET /audit": (OWN, "audit", None),
    "GET /secrets": (OWN, "secrets", None),
    "POST /secrets": (OWN, "secrets", {"name": "token", "value": "theirs"}),
    "GET /secrets/{secretID}": (OWNED, "secrets", None),
    "POST /secrets/{secretID}": (OWNED, "secrets", {"value": "theirs"}),
    "DELETE /secrets/{secretID}": (OWNED, "secrets", None),
    "POST /v1/sandboxes": (OWNED, "write", {"from_snapshot": "{snapshot}"}),
    "GET /v1/sandboxes": (OWN, "read", None),
    f"GET {PANDA}": (OWNED, "read", None),
    f"DELETE {PANDA}": (OWNED, "write", None),
    f"POST {PANDA}/exec": (OWNED, "write", {"cmd": "touch /entered"}),
    f"POST {PANDA}/exec/stream": (OWNED, "write", {"cmd": "touch /entered"}),
    f"POST {PANDA}/fork": (OWNED, "write", None),
    f"POST {PANDA}/fork-tree": (OWNED, "write", {"count": 1}),
    f"GET {PANDA}/fs": (OWNED, "write", FILE),
    f"PUT {PANDA}/fs": (OWNED, "write", "?path=/entered"),
    f"GET {PANDA}/fs/dir": (OWNED, "write", "?path=/etc"),
    f"GET {PANDA}/fs/stat": (OWNED, "write", FILE),
    f"POST {PANDA}/hibernate": (OWNED, "write", None),
    f"GET {PANDA}/lifecycle": (OWNED, "read", None),
    f"PATCH {PANDA}/lifecycle": (OWNED, "write", {"ttl_seconds": 1}),
    f"GET {PANDA}/logs": (OWNED, "write", None),
    f"POST {PANDA}/pause": (OWNED, "write", None),
    f"GET {PANDA}/ports": (OWNED, "write", None),
    f"POST {PANDA}/promote": (OWNED, "write", None),
    f"POST {PANDA}/repl/sessions": (OWNED, "write", None),
    f"DELETE {PANDA}/repl/sessions/{{session}}": (OWNED, "write", None),
    f"POST {PANDA}/repl/sessions/{{session}}/run": (OWNED, "write", {"code": "1"}),
    f"POST {PANDA}/resume": (OWNED, "write", None),
    f"POST {PANDA}/snapshots": (OWNED, "write", None),
    f"POST {PANDA}/wake": (OWNED, "write", None),
    "GET /v1/snapshots": (OWN, "read", None),
    "GET /v1/snapshots/{id}": (OWNED, "read", None),
    "DELETE /v1/snapshots/{id}": (OWNED, "write", None),
} | dict.fromkeys(
    [
        "GET /region",
        "GET /region/audit",
        "GET /region/backups",
        "POST /region/backups",
        "DELETE /region/backups/{backupID}",
        "PUT /region/controls/{id}",
        "DELETE /region/controls/{id}",
        "GET /region/events",
        "GET /region/keys",
        "DELETE /region/keys/{keyID}",
        "GET /region/moves/{sandboxID}",
        "POST /region/restore",
        "POST /region/retire",
        "GET /region/sandboxes/{sandboxID}/memory",
        "GET /region/sandboxes/{sandboxID}/story",
        "GET /region/sandboxes/{sandboxID}/usage",
        "GET /region/sealing",
        "GET /region/starts",
        "GET /region/store",
        "GET /region/targets",
        "GET /region/teams",
        "PUT /region/teams/{team}",
        "DELETE /region/teams/{team}",
        "GET /region/teams/{team}/audit",
        "POST /region/teams/{team}/keys",
        "POST /region/upgrade",
        "GET /region/usage",
        "DELETE /region/workers/{name}",
        "GET /region/workers/{name}/drain",
        "PUT /region/workers/{name}/drain",
        "DELETE /region/workers/{name}/drain",
    ],
    (OPERATOR, "operator", None),
)

INSIDE = [
    ("GET", "/files" + FILE),
    ("POST", "/files?path=/entered&username=root"),
    ("POST", "/process.Process/List"),
    ("POST", "/process.Process/Start"),
    ("POST", "/filesystem.Filesystem/Stat"),
    ("GET", "/health"),
]


def send(region, route, things, key, token=None):
    method, path = route.split()
    extra = ROUTES[route][2]
    fill = things | {"id": things["snapshot" if "/snapshots/" in path else "sandboxID"]}
    body = None
    if isinstance(extra, dict):
        body = {k: v.format_map(fill) if isinstance(v, str) else v for k, v in extra.items()}
    elif extra:
        path += extra
    headers = {"X-API-KEY": key, "Authorization": f"Bearer {key}"} if key else {}
    headers |= {"X-Access-Token": token} if token else {}
    url = region.env["E2B_API_URL"] + path.format_map(fill)
    with region.http.stream(method, url, headers=headers, json=body) as answer:
        if not answer.headers.get("Content-Type", "").startswith("text/event-stream"):
            answer.read()
            return answer
        # A stream has no end, but its past events come at once.
        answer.request.extensions["timeout"]["read"] = 1
        told = b""
        with suppress(httpx.ReadTimeout):
            for piece in answer.iter_bytes():
                told += piece
        return httpx.Response(answer.status_code, content=told)


def told(answer, things):
    """All that an answer says, without the names that the caller gave."""
    text = answer.text
    for kind, name in things.items():
        text = text.replace(name, kind)
    return answer.status_code, text


def test_the_list_has_every_route(region):
    paths = region.api("GET", "/openapi.json").json()["paths"]
    documented = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    assert documented | {"GET /openapi.json"} == set(ROUTES)
    # The other ways to add a route leave it out of the document.
    source = "".join(file.read_text() for crate in SOURCES for file in crate.rglob("*.rs"))
    added = re.findall(r"\.(?:route|nest)(?:_service)?\(\s*([^,]*),", source)
    console = ['"/console"', '"/console/"', '"/console/{*path}"']
    assert sorted(added) == [*console, '"/openapi.json"', '"/v1/{*rest}"']
    assert region.http.get(region.env["E2B_API_URL"] + "/v1/anything").status_code == 401


def test_no_route_serves_a_stranger_a_sibling_or_another_team(region):
    with new_team(region) as blue, new_team(region) as red:
        parent = Sandbox.create(api_key=blue.key, network={"allow_public_traffic": False})
        path = f"/sandboxes/{parent.sandbox_id}"
        target, sibling, ended = (
            it["sandbox"] for it in blue.call("POST", path + "/fork", count=3)
        )
        blue.call("DELETE", f"/sandboxes/{ended['sandboxID']}")
        built = Template.build(Template().from_base_image(), "compiled", api_key=blue.key)
        red.call("POST", "/v3/templates", name="theirs")
        link = red.call("GET", "/templates/theirs/files/abc")
        volume_token = red.call("POST", "/volumes", name="other")["token"]
        things = {
            "templateID": "compiled",
            "alias": "compiled",
            "buildID": built.build_id,
            "hash": "f" * 64,
            "session": "9" * 32,
            "volumeID": blue.call("POST", "/volumes", name="ours")["volumeID"],
            "ticket": link["url"].rpartition("/")[2].replace(red.name, blue.name),
            "sandboxID": target["sandboxID"],
            "snapshot": blue.call("POST", path + "/snapshots", name="warmed")["snapshotID"],
            "name": "warmed",
            "secretID": blue.call("POST", "/secrets", name="token", value="ours")["secretID"],
            "team": blue.name,
            "keyID": "a" * 32,
            "backupID": "b" * 32,
        }
        unheard_of = {"sandboxID": "c" * 20, "snapshot": "d" * 32, "name": "unheard"}
        unheard_of |= {"templateID": "unmade", "alias": "unmade", "volumeID": "7" * 32}
        unheard_of |= {"buildID": "88888888-8888-4888-8888-888888888888"}
        unheard_of = things | unheard_of | {"secretID": "sec_" + "e" * 32}
        of_the_ended = things | {"sandboxID": ended["sandboxID"]}
        reader, token = blue.issue("read"), sibling["envdAccessToken"]
        before = blue.call("GET", "/audit"), blue.call("GET", "/v2/sandboxes")

        for route, (kind, scope, _) in ROUTES.items():
            if kind == OPEN:
                assert send(region, route, things, None).status_code == 200, route
                continue
            assert send(region, route, things, None).status_code == 401, route
            assert send(region, route, things, token, token).status_code == 401, route

            if kind == SIGNED:
                for key in (blue.key, red.key, volume_token):
                    assert send(region, route, things, key).status_code == 401, route
                continue

            read = send(region, route, things, reader)
            assert read.status_code == (200 if scope == "read" else 403), (route, read.text)
            assert "AccessToken" not in read.text, route

            answer = send(region, route, things, red.key)
            if kind == OPERATOR:
                assert answer.status_code == 403, route
            elif kind == OWN:
                assert answer.is_success, (route, answer.text)
                assert told(answer, things | {"parent": parent.sandbox_id})[1] == answer.text, route
            else:
                absent = told(send(region, route, unheard_of, red.key), unheard_of)
                assert absent[0] == 404 and told(answer, things) == absent, (route, answer.text)
                assert told(send(region, route, of_the_ended, red.key), of_the_ended) == absent

        check_the_ways_in(region, parent, target, sibling, red.key)
        assert (blue.call("GET", "/audit"), blue.call("GET", "/v2/sandboxes")) == before
        assert not Sandbox.connect(target["sandboxID"], api_key=blue.key).files.exists("/entered")

        # What is left are the routes that name a thing of the other team's beside one's own.
        once = {"Idempotency-Key": "the same"}
        ours, theirs = (it.api("POST", "/sandboxes", headers=once).json() for it in (blue, red))
        assert ours["sandboxID"] != theirs["sandboxID"]
        for snapshot in (things["snapshot"], things["name"]):
            rollback = f"/sandboxes/{theirs['sandboxID']}/rollback"
            assert red.api("POST", rollback, json={"snapshotID": snapshot}).status_code == 404


def check_the_ways_in(region, parent, target, sibling, foreign_key):
    """Checks the requests that the proxy takes before any route: by a header, a host name or a
    signature.
    """
    url, name = region.env["E2B_API_URL"], target["sandboxID"]
    strangers = [
        {},
        {"X-API-KEY": foreign_key, "Authorization": f"Bearer {foreign_key}"},
        {"X-Access-Token": foreign_key, "E2B-Traffic-Access-Token": foreign_key},
        {
            "X-Access-Token": sibling["envdAccessToken"],
            "E2B-Traffic-Access-Token": sibling["trafficAccessToken"],
        },
    ]
    for port, status in [(49983, 401), (8000, 403)]:
        by_header = {"E2b-Sandbox-Id": name, "E2b-Sandbox-Port": str(port)}
        for address in [by_header, {"Host": f"{port}-{name}.localhost"}]:
            for method, path in INSIDE:
                for shown in strangers:
                    answer = region.http.request(method, url + path, headers=address | shown)
                    assert answer.status_code == status, (method, path, address, shown)
    signed = f"{url}/files?{urlsplit(parent.download_url('/etc/hosts')).query}"
    assert region.http.get(signed, headers={"E2b-Sandbox-Id": parent.sandbox_id}).is_success
    assert region.http.get(signed, headers={"E2b-Sandbox-Id": name}).status_code == 401
