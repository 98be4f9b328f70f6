"""A sandbox of another size than its template's."""

import pytest
from e2b import SandboxException

from guest_size import assert_size
from sandboxes import LIFETIME_SECONDS, PATIENCE_SECONDS, create, shell

# The agent makes this link as the guest boots, so its time tells one boot from another.
BOOTED_AT = "stat -c %y /dev/fd"


def test_a_size_boots_once_and_a_paused_sandbox_changes_size_only_if_it_may_reboot(
    region, command_line
):
    first = create(cpu_count=2, memory_mb=768)
    assert_size(region, first, 2, 768, 4096)
    later = command_line.json("create", "--cpus=2", "--memory-mib=768")
    assert later["templateID"] == "base"
    assert command_line.sh(later["sandboxID"], BOOTED_AT) == shell(first, BOOTED_AT)
    assert region.api("GET", "/v2/templates").json() == []
    assert region.api("GET", "/snapshots").json() == []
    assert len(region.api("GET", "/v2/sandboxes").json()) == 2

    checksum = shell(first, "head -c 1M /dev/urandom >data; sha256sum data")
    first.pause(request_timeout=PATIENCE_SECONDS)
    with pytest.raises(SandboxException, match="lose its processes"):
        first.connect(on_resume={"memory_mb": 384})
    smaller = {"action": "reboot", "cpu_count": 1, "memory_mb": 384}
    first.connect(LIFETIME_SECONDS, on_resume=smaller, request_timeout=PATIENCE_SECONDS)
    assert_size(region, first, 1, 384, 4096)
    assert shell(first, "sha256sum data") == checksum
    assert "pause it" in command_line.refusal("resume", first.sandbox_id, "--cpus=2", "--reboot")
    assert "large enough" in command_line.refusal("create", "--memory-mib=262144")
