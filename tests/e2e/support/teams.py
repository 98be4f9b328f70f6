"""Teams in a region that other tests share."""

import secrets
from contextlib import contextmanager


class Team:
    def __init__(self, region, name):
        self.region = region
        self.name = name
        self.key = self.issue("write", "secrets", "audit")

    def issue(self, *scopes):
        path = f"/region/teams/{self.name}/keys"
        answer = self.region.api("POST", path, json={"scopes": scopes})
        return answer.raise_for_status().json()["key"]

    def api(self, method, path, **options):
        headers = {"X-API-KEY": self.key} | options.pop("headers", {})
        return self.region.api(method, path, headers=headers, **options)

    def call(self, method, path, **body):
        """The answer to a request that must succeed."""
        answer = self.api(method, path, json=body or None)
        assert answer.is_success, answer.text
        return answer.json() if answer.content else None

    def set_quotas(self, **quotas):
        self.region.api("PUT", f"/region/teams/{self.name}", json=quotas).raise_for_status()


@contextmanager
def new_team(region):
    name = f"team-{secrets.token_hex(4)}"
    region.api("PUT", f"/region/teams/{name}").raise_for_status()
    team = Team(region, name)
    try:
        yield team
    finally:
        team.set_quotas()
        for sandbox in team.call("GET", "/v2/sandboxes"):
            team.call("DELETE", f"/sandboxes/{sandbox['sandboxID']}")
        for snapshot in team.call("GET", "/snapshots"):
            team.call("DELETE", f"/templates/{snapshot['snapshotID']}")
        for template in team.call("GET", "/v2/templates"):
            team.api("DELETE", f"/templates/{template['templateID']}")
        for volume in team.call("GET", "/volumes"):
            team.call("DELETE", f"/volumes/{volume['volumeID']}")
        region.api("DELETE", f"/region/teams/{name}").raise_for_status()
