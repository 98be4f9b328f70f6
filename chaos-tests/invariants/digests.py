"""Replicas at the same index have the same digest, whenever each of them gets there."""

from findings import Findings
from rig.cluster import Cluster


class Digests:
    def __init__(self, cluster: Cluster, findings: Findings) -> None:
        self.cluster = cluster
        self.findings = findings
        self._seen: dict[int, dict[int, str]] = {}

    def compare(self) -> bool:
        """Whether every replica gave a digest, and at the same index."""
        status = self.cluster.status()
        told = [control for control in status["controls"] if control["digest"]] if status else []
        for control in told:
            index = control["digestIndex"]
            digest = control["digest"]
            others = self._seen.setdefault(index, {})
            if set(others.values()) - {digest}:
                self.findings.violation(
                    f"at index {index}, control-{control['id']} has the digest {digest}; "
                    f"before it there were {others}"
                )
            if others and control["id"] not in others:
                self.findings.count("checks", "digests compared")
            others[control["id"]] = digest
        indexes = [control["digestIndex"] for control in told]
        return len(indexes) == len(self.cluster.controls) and len(set(indexes)) == 1
