"""An operator who keeps making backups, and at the end restores the last in another region."""

import subprocess
from pathlib import Path

from garage import BUCKET
from load.api import Api
from region import Region, inherit_sealing_keys, wait_for
from rig.cluster import BASE_MEMORY_MIB


class BackupClient:
    def __init__(self, api: Api) -> None:
        self.api = api
        self.cluster = api.cluster
        self.last: dict[str, str] = {}

    def step(self) -> None:
        if (made := self.api.call("backup", "POST", "/region/backups", {})).ok:
            self.last = made.json()
            self.delete(keeping=self.last["backupID"])

    def delete(self, keeping: str | None = None) -> bool:
        """Deletes every backup but `keeping`, including those whose answers were lost. Returns
        whether there was none to delete.
        """
        backups = (self.cluster.status() or {}).get("backups")
        unwanted = {backup["backupID"] for backup in backups or []} - {keeping}
        for backup in unwanted:
            self.api.call("delete-backup", "DELETE", f"/region/backups/{backup}")
        return backups is not None and not unwanted

    def check(self, folder: Path) -> None:
        """Restores the last backup in a new region in `folder`. Call this when nothing but the
        backup keeps its objects.
        """
        cluster = self.cluster
        garage = self.cluster.garage
        findings = self.api.findings
        inherit_sealing_keys(cluster.certs, folder)
        options = [f"--store={garage.store}", "--workers=1", "--accelerator=tcg"]
        options.append(f"--base-memory-mib={BASE_MEMORY_MIB}")
        with Region(cluster.binary, folder, options, garage.env) as region:
            backup = f"{self.last['clusterID']}/{self.last['backupID']}"
            for verb in [["cluster", "restore", backup], ["store", "check"]]:
                command = [str(cluster.binary), *verb]
                env = garage.env | region.env
                done = subprocess.run(command, env=env, capture_output=True, text=True)
                findings.note(f"in the restored region, {' '.join(verb)}: {done.stdout}")
                if done.returncode != 0:
                    findings.violation(f"the last backup is not whole: {done.stdout}{done.stderr}")
            findings.count("checked restores", "backup")
            own = region.api("GET", "/region").json()["clusterID"]
        for key in garage.objects():
            if key.startswith(own):
                garage.s3.delete_object(Bucket=BUCKET, Key=key)
        wait_for("the backups to be deleted", self.delete)
