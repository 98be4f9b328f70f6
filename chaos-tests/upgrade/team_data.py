"""One of everything that a team can keep, made by the first release, and the checks of it."""

import os
import secrets
from pathlib import Path
from typing import Any

import httpx
from e2b import Sandbox, Secret, Template, Volume

from internet import Internet
from region import MIB, wait_for
from sandboxes import PATIENCE_SECONDS, ask_keeper, fork, shell, start_keeper
from upgrade.fleet import Fleet

TEAM = "acme"
DAY_SECONDS = 86400
SITE = "api.site.test"


class TeamData:
    """Every sandbox and snapshot descends from one, and so has the same memory and files."""

    def __init__(self, fleet: Fleet, world: Internet, scratch: Path) -> None:
        self.fleet = fleet
        self.world = world
        os.environ["E2B_VOLUME_API_URL"] = fleet.urls[0]
        self.secret = secrets.token_hex(16)
        self.note = secrets.token_hex(16)
        self.big_file = os.urandom(3 * MIB + 1)
        self._make_team()
        Secret.create("token", self.secret, api_key=self.key)
        self.volume = Volume.create("data", api_key=self.key)
        self.volume.write_file("big", self.big_file)
        self.volume.write_file("note", self.note)
        (scratch / "page").write_text(self.note)
        recipe = Template(file_context_path=scratch).from_template("base").copy("page", "/opt/page")
        Template.build(recipe, "tool", api_key=self.key)
        self._make_sandboxes()

    def _make_team(self) -> None:
        def issue(*scopes: str) -> dict[str, str]:
            return dict(self._as_operator("POST", f"/region/teams/{TEAM}/keys", {"scopes": scopes}))

        self._as_operator("PUT", f"/region/teams/{TEAM}", {})
        self.key = issue("write", "secrets", "audit")["key"]
        self.read_key = issue("read")["key"]
        revoked = issue("write")
        self.revoked_key = revoked["key"]
        self._as_operator("DELETE", f"/region/keys/{revoked['keyID']}")

    def _make_sandboxes(self) -> None:
        self.running = self.create("tool", envs={"NOTE": self.note})
        start_keeper(self.running, 8)
        self.checksum = ask_keeper(self.running, "checksum")
        shell(self.running, f"echo -n {self.note} >note")
        for name, memory in [("warm", True), ("cold", False)]:
            self._on(self.running, "POST", "snapshots", {"name": name, "memory": memory})

        self.paused, self.paused_cold, self.autosaved, self.undoable = (
            fork(self.running, "other-host") for _ in range(4)
        )
        for sandbox in (self.autosaved, self.undoable):
            sandbox.set_timeout(DAY_SECONDS)
        self._on(self.paused, "POST", "pause", {})
        self._on(self.paused_cold, "POST", "pause", {"memory": False})
        self._on(self.autosaved, "PUT", "autosave", {"everySeconds": 20, "failover": True})
        wait_for("a save", lambda: self.detail(self.autosaved)["savedAt"])
        self._on(self.undoable, "PUT", "checkpoints", {"keep": 1})
        shell(self.undoable, "rm note")
        self.auto_pausing = self.create("warm", lifecycle={"on_timeout": "pause"})

    def create(self, template: str, **options: Any) -> Sandbox:
        headers = {"Authorization": f"Bearer {Secret.fill('token')}"}
        network: Any = {"rules": {SITE: [{"transform": {"headers": headers}}]}}
        return Sandbox.create(
            template,
            timeout=DAY_SECONDS,
            request_timeout=PATIENCE_SECONDS,
            api_key=self.key,
            network=network,
            volume_mounts={"/data": "data"},
            **options,
        )

    def connect(self, sandbox: Sandbox) -> Sandbox:
        return Sandbox.connect(
            sandbox.sandbox_id, DAY_SECONDS, request_timeout=PATIENCE_SECONDS, api_key=self.key
        )

    def detail(self, sandbox: Sandbox) -> Any:
        return self._on(sandbox, "GET", "")

    def check(self, sandbox: Sandbox, memory: bool = True) -> None:
        """Checks a sandbox's memory, variable and secret, and a file each of its template, its disk
        and its volume.
        """
        visit = secrets.token_hex(8)
        script = f"cat /opt/page note /data/note; echo -n $NOTE; curl -sS https://{SITE}/{visit}"
        found = shell(sandbox, script)
        assert found == self.note * 4 + "page", f"sandbox {sandbox.sandbox_id} has {found!r}"
        assert self.world.seen(f"/{visit} with Bearer {self.secret}") == 1
        assert not memory or ask_keeper(sandbox, "checksum") == self.checksum

    def check_and_kill(self, sandbox: Sandbox, memory: bool = True) -> None:
        self.check(sandbox, memory)
        sandbox.kill()

    def check_running(self) -> None:
        """Checks the running sandboxes, through the tokens that the first release gave out."""
        for sandbox in (self.running, self.autosaved):
            self.check(sandbox)
            self.check_and_kill(fork(sandbox, "other-host"))

    def check_undo(self) -> None:
        assert self._on(self.undoable, "POST", "undo")["undone"] == "rm note"
        self.check_and_kill(self.undoable)

    def check_stored(self) -> None:
        """Checks all that a backup has, and leaves the paused sandboxes paused."""
        self.check_and_kill(fork(self.paused, "auto"))
        self.check_and_kill(self.create("warm"))
        self.check_and_kill(self.create("cold"), memory=False)
        fresh = self.create("tool")
        assert shell(fresh, "cat /opt/page /data/note") == self.note * 2
        fresh.kill()
        volume = Volume.connect(self.volume.volume_id, api_key=self.key)
        assert volume.read_file("big", format="bytes") == self.big_file
        for key, status in [(self.read_key, 200), (self.revoked_key, 401)]:
            assert self._request(key, "GET", "/v2/sandboxes").status_code == status
        assert self._request(self.read_key, "POST", "/v2/sandboxes", {}).status_code == 403

    def check_resumes(self) -> None:
        """An old guest, with its old agent, goes on through the new build's captures."""
        self.check(self.connect(self.paused_cold), memory=False)
        resumed = self.connect(self.paused)
        child = fork(resumed, "same-host")
        self.check_and_kill(fork(child, "other-host"))
        child.files.write("upload", self.note)
        child.pause()
        self._on(child, "POST", "connect", {"timeout": DAY_SECONDS, "memory": False})
        assert self.connect(child).files.read("upload") == self.note
        child.kill()
        self._on(resumed, "POST", "rollback", {"snapshotID": "warm"})
        self.check(resumed)

    def check_new_work(self) -> None:
        """Checks that the new build can add to the old one's template, volume and story."""
        recipe = Template().from_template("tool").run_cmd("cat /opt/page >/tmp/copy", user="root")
        Template.build(
            recipe.run_cmd("mv /tmp/copy /opt", user="root"), "derived", api_key=self.key
        )
        derived = self.create("derived")
        shell(derived, "cp /opt/copy /data/copy")
        derived.kill()
        assert self.volume.read_file("copy") == self.note
        assert f"echo -n {self.note} >note" in str(self._on(self.running, "GET", "story"))
        assert self.detail(self.auto_pausing)["autosave"]["everySeconds"] == 60
        wait_for("its first save", lambda: self.detail(self.auto_pausing)["savedAt"])

    def _on(self, sandbox: Sandbox, method: str, verb: str, body: object = None) -> Any:
        path = f"/sandboxes/{sandbox.sandbox_id}/{verb}".rstrip("/")
        return succeeded(self._request(self.key, method, path, body))

    def _as_operator(self, method: str, path: str, body: object = None) -> Any:
        return succeeded(self._request(self.fleet.key, method, path, body))

    def _request(self, key: str, method: str, path: str, body: object = None) -> httpx.Response:
        url = self.fleet.urls[0] + path
        headers = {"X-API-KEY": key}
        return self.fleet.http.request(
            method, url, json=body, headers=headers, timeout=PATIENCE_SECONDS
        )


def succeeded(answer: httpx.Response) -> Any:
    assert answer.is_success, f"{answer.request.method} {answer.url}: {answer.text}"
    return answer.json() if answer.content else None
