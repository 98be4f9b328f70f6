"""Variables that are accepted let commands start, and the others are refused by name."""

import pytest
from e2b import SandboxException

from sandboxes import create, shell

LONGEST = 131_070


def test_the_longest_variable_works_and_a_longer_one_is_refused_at_each_way_in(region):
    longest, longer = {"A": "b" * (LONGEST - 1)}, {"A": "b" * LONGEST}
    sandbox = create(envs=longest)
    assert shell(sandbox, "printenv A | wc -c") == str(LONGEST)

    with pytest.raises(SandboxException, match=f"A.* holds {LONGEST + 1} bytes"):
        create(envs=longer)
    body = {"children": [{"envVars": longer}]}
    refusal = region.api("POST", f"/sandboxes/{sandbox.sandbox_id}/fork", json=body)
    assert refusal.status_code == 400 and f"holds {LONGEST + 1} bytes" in refusal.text
    for command, envs, words in [
        ("true", longer, f'"A" is a variable of {LONGEST + 1} bytes'),
        ("true", {f"V{n}": "b" * 100_000 for n in range(21)}, "come to over 2 MiB"),
        ("#" * 200_000, {}, "upload it as a file"),
    ]:
        with pytest.raises(SandboxException, match=words):
            sandbox.commands.run(command, envs=envs)
