"""The web console, in headless Chromium.

With FORKYARD_TEST_SCREENSHOTS set to a folder, it leaves a picture of each page there.
"""

import os
import re
import shutil
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from e2b import Sandbox
from playwright.sync_api import expect, sync_playwright

from region import wait_for
from simulated_region import WORKERS, running_simulated_region
from teams import new_team

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 120_000
MARKUP = [
    "<img id=planted src=x onerror=window.planted=1>",
    '"><script id=planted>window.planted=1</script>',
    "</span><b id=planted>&amp;",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def page(browser):
    """A tab, whose test fails if a script throws or the page's policy has to stop anything."""
    size = {"width": 1440, "height": 860}
    with browser.new_context(viewport=size, color_scheme="dark") as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda said: faults.append(said.text))
        yield page
        picture(page, "last")
    assert [fault for fault in faults if not fault.startswith("Failed to load resource")] == []


def picture(page, name):
    if folder := os.environ.get("FORKYARD_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Sign in").click()


def sign_in(page, region, key=None, at=""):
    page.goto(f"{region.env['E2B_API_URL']}/console{at}")
    enter_key(page, key or region.env["E2B_API_KEY"])


def go(page, section):
    page.get_by_role("navigation").get_by_role("link", name=section).click()
    expect(page).to_have_title(f"{section} · Forkyard")


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def rows(page):
    return page.get_by_role("rowgroup").locator("a[role=row]")


def row(page, id):
    return page.locator(f"#row-{id}")


@contextmanager
def doing(page, verb):
    """Opens an action's dialog, and afterwards confirms it."""
    page.get_by_role("button", name=verb, exact=True).click()
    dialog = page.get_by_role("dialog")
    yield dialog
    dialog.get_by_role("button", name=verb, exact=True).click()
    expect(dialog).to_have_count(0)


def do(page, verb):
    with doing(page, verb):
        pass


def open_shell(page):
    page.get_by_role("button", name="Open a shell").click()
    expect(card(page, "Terminal")).to_contain_text("Connected")


def fork(region, parent, placement, *metadata):
    body = {"children": [{"metadata": it} for it in metadata], "timeout": 1800}
    headers = {"Forkyard-Placement": placement}
    answer = region.api("POST", f"/sandboxes/{parent}/fork", json=body, headers=headers)
    return [child["sandbox"]["sandboxID"] for child in answer.raise_for_status().json()]


def test_the_overview_and_the_tree_follow_the_region(region, page):
    sign_in(page, region)
    expect(card(page, "Workers").locator("tbody tr")).to_have_text([re.compile("answering")] * 2)
    expect(card(page, "Control nodes").locator("tbody tr")).to_have_count(3)
    expect(card(page, "Control nodes").get_by_text("leader")).to_have_count(1)
    expect(card(page, "Fork tree")).to_contain_text("No sandboxes")

    root = Sandbox.create(timeout=1800, metadata={"step": "checkout"}).sandbox_id
    plans = []
    for name, placement in zip("ABC", ["same-host", "other-host", "same-host"], strict=True):
        plans += fork(region, root, placement, {"step": f"plan {name}"})
    tries = []
    for number, placement in enumerate(["same-host", "other-host", "same-host"], 1):
        tries += fork(region, plans[0], placement, {"step": f"patch {number}"})
    checks = fork(region, tries[1], "same-host", {"step": "unit tests"}, {"step": "lint"})
    fork(region, plans[1], "other-host", {"step": "patch 4"})
    region.api("POST", f"/sandboxes/{plans[2]}/pause").raise_for_status()
    region.api("DELETE", f"/sandboxes/{plans[0]}").raise_for_status()

    expect(row(page, plans[0])).to_contain_text("ended")
    expect(row(page, plans[2])).to_contain_text("paused")
    expect(row(page, checks[1])).to_have_attribute("aria-level", "4")
    expect(row(page, checks[1])).to_contain_text(region.worker_of(checks[1]))
    expect(rows(page)).to_have_count(10)
    starts = region.api("GET", "/region/starts").json()
    expect(card(page, "Start latency").locator("circle")).to_have_count(len(starts))
    expect(card(page, "Start latency")).to_contain_text("Fork, other host")
    expect(page.locator(".tile", has_text="Running").locator("strong")).to_have_text("8")
    expect(card(page, "Usage by team")).to_contain_text("default")
    size = r"[\d.,]+ (?:[KMG]i)?B"
    used = page.locator(".tile", has_text="Memory used")
    expect(used).to_contain_text(re.compile(f"{size} shared{size} spilled$"))
    figures = re.compile(f"{size} of {size}{size}{size}$")
    expect(card(page, "Workers").locator("tbody tr")).to_have_text([figures] * 2)
    picture(page, "overview")
    page.set_viewport_size({"width": 1280, "height": 860})
    assert card(page, "Workers").locator("> div").evaluate("it => it.scrollWidth <= it.clientWidth")
    picture(page, "narrow")

    go(page, "Fork tree")
    page.reload()
    expect(row(page, checks[1])).to_have_attribute("aria-level", "4")
    picture(page, "tree")
    row(page, plans[0]).get_by_title("3 children").click()
    expect(rows(page)).to_have_count(5)
    page.get_by_label("Search").fill("STEP=lint")
    line = [root, plans[0], tries[1], checks[1]]
    expect(rows(page)).to_have_text([re.compile(f"^{id}") for id in line])

    page.get_by_label("Search").fill(plans[0])
    expect(rows(page)).to_have_count(7)

    go(page, "Sandboxes")
    expect(rows(page)).to_have_count(9)
    page.emulate_media(color_scheme="light")
    picture(page, "sandboxes")
    page.get_by_label("Search").fill("paused plan")
    expect(rows(page)).to_have_text([re.compile(f"^{plans[2]}")])
    page.get_by_label("Search").press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(plans[2])
    page.go_back()
    expect(page.get_by_label("Search")).to_have_value("paused plan")


def test_a_sandbox_is_entered_forked_paused_rolled_back_and_killed(region, page):
    sandbox = Sandbox.create(timeout=1800, metadata={"job": "nightly"})
    id = sandbox.sandbox_id
    sandbox.commands.run("echo first > note")
    asked = []
    page.on("request", lambda request: asked.append(request.url.rpartition("/")[2]))
    sign_in(page, region, at=f"#/sandboxes/{id}")
    story, terminal, state = card(page, "Story"), card(page, "Terminal"), page.locator("h1 + span")
    expect(story).to_contain_text("echo first > note")
    memory = card(page, "Memory on the host")
    expect(memory).to_contain_text(re.compile(r"Used[\d.]+ MiBShared\d.*Spilled\d"))
    assert "metrics" not in asked, "a look must leave an idle guest alone"
    page.get_by_role("button", name="Ask the guest").click()
    expect(card(page, "Usage")).to_contain_text(re.compile("vCPU-s.*Memory"))

    with doing(page, "Snapshot") as dialog:
        dialog.get_by_label("Name").fill("good")
    open_shell(page)
    page.keyboard.type("echo second > note; ls --color /; echo $((6 * 7))=answer; sleep 999\n")
    expect(terminal).to_contain_text("42=answer")
    wait_for("sleep", lambda: sandbox.commands.run("pgrep -x sleep || true").stdout)
    page.keyboard.press("Control+c")
    page.keyboard.type("echo status=$?\n")
    expect(terminal).to_contain_text("status=130")
    assert sandbox.files.read("note") == "second\n"
    picture(page, "sandbox")

    do(page, "Pause")
    expect(state).to_have_text("paused")
    expect(terminal).to_contain_text("Cut off")
    expect(memory).to_contain_text("Used0 B")
    assert region.detail(id)["state"] == "paused"
    do(page, "Resume")
    expect(state).to_have_text("running")
    with doing(page, "Roll back") as dialog:
        expect(dialog).to_contain_text("snapshot good")
        picture(page, "dialog")
    expect(story).to_contain_text("rolled back")
    open_shell(page)
    page.keyboard.type("echo note=$(cat note)\n")
    expect(terminal).to_contain_text("note=first")

    go(page, "Snapshots")
    expect(rows(page)).to_have_text([re.compile(rf"good.*{id}.*\d (Ki|Mi)B")])
    picture(page, "snapshots")
    wait_for("the shell to be killed", lambda: not sandbox.commands.list())
    rows(page).click()
    with doing(page, "Fork") as dialog:
        dialog.get_by_label("Children").fill("2")
        dialog.get_by_label("Placement").select_option("other-host")
    expect(rows(page)).to_have_count(3)
    listed = region.api("GET", "/v2/sandboxes").json()
    assert [it["workerID"] == region.worker_of(id) for it in listed] == [False, False, True]

    row(page, id).get_by_text(id).click()
    with doing(page, "Kill") as dialog:
        dialog.get_by_label("descendants").check()
    expect(story.locator(".what").last).to_have_text("ended")
    expect(page.get_by_role("button", name="Fork")).to_have_count(0)
    assert region.api("GET", "/v2/sandboxes").json() == []
    page.reload()
    expect(story).to_contain_text("echo first > note")
    picture(page, "ended")
    region.api("DELETE", "/templates/good").raise_for_status()


def test_markup_stays_text_wherever_it_comes_from(region, page):
    def shows_as_text(where, texts=MARKUP):
        for text in texts:
            expect(where).to_contain_text(text)
        expect(page.locator("#planted")).to_have_count(0)
        assert page.evaluate("window.planted") is None

    sandbox = Sandbox.create(timeout=1800, metadata={text: text for text in MARKUP})
    path = f"/sandboxes/{sandbox.sandbox_id}"
    sandbox.files.write("/tmp/markup", "\n".join([*MARKUP, "\x1b]0;planted\x07"]))
    sandbox.commands.run("cat /tmp/markup > /dev/console", user="root")
    region.api("PUT", path + "/checkpoints", json={"keep": 1}).raise_for_status()
    sandbox.commands.run("true # " + " ".join(MARKUP))

    sign_in(page, region)
    shows_as_text(card(page, "Fork tree"))
    go(page, "Sandboxes")
    page.get_by_label("Search").fill(MARKUP[0])
    shows_as_text(rows(page))
    rows(page).click()
    shows_as_text(card(page, "Details"))
    for kind in ["console", "command"]:
        page.get_by_label("Lines").select_option(kind)
        shows_as_text(page.get_by_role("log"))
    page.get_by_label("Lines").select_option("")

    page.get_by_role("button", name="Roll back").click()
    shows_as_text(page.get_by_role("dialog"))
    page.get_by_role("button", name="Cancel").click()
    # No name may have markup in it, and the refusal quotes the name.
    page.get_by_role("button", name="Snapshot").click()
    page.get_by_label("Name").fill("<b id=planted>")
    page.get_by_label("Name").press("Enter")
    shows_as_text(page.get_by_role("dialog").get_by_role("alert"), ["<b id=planted>"])
    page.get_by_role("button", name="Cancel").click()

    open_shell(page)
    page.keyboard.type("cat /tmp/markup\n")
    shows_as_text(card(page, "Terminal"))
    assert "planted" not in page.title()
    picture(page, "markup")

    for address in [MARKUP[0], "..%2fteam"]:
        page.goto(f"{region.env['E2B_API_URL']}/console/#/sandboxes/{address}")
        shows_as_text(page.get_by_role("main"), ["not a sandbox's id"])


def test_a_key_sees_and_does_only_what_it_may(region, page):
    with new_team(region) as team:
        ours = team.call("POST", "/sandboxes", timeout=1800)["sandboxID"]
        theirs = Sandbox.create(timeout=1800).sandbox_id
        sign_in(page, region, "wrong")
        expect(page.get_by_role("alert")).to_contain_text("not one of this region's")
        picture(page, "signin")
        enter_key(page, team.issue("audit"))
        expect(page.get_by_role("alert")).to_contain_text("scope read, write or operator")

        keys = f"/region/teams/{team.name}/keys"
        reader = region.api("POST", keys, json={"scopes": ["read"]}).json()
        enter_key(page, f" {reader['key']} ")
        expect(rows(page)).to_have_text([re.compile(f"^{ours}")])
        expect(page.get_by_role("link", name="Overview")).to_have_count(0)
        rows(page).click()
        expect(card(page, "Details")).to_contain_text("base")
        expect(card(page, "Story")).to_contain_text("scope `write`")
        expect(page.get_by_role("main").get_by_role("button")).to_have_text(["Ask the guest"])
        region.api("DELETE", f"/region/keys/{reader['keyID']}").raise_for_status()
        expect(page.get_by_role("alert")).to_contain_text("revoked")

        def look_up(id):
            go(page, "Sandboxes")
            page.get_by_label("Search").fill(id)
            page.get_by_role("link", name=id).click()

        enter_key(page, team.key)
        look_up(theirs)
        expect(card(page, "Story")).to_contain_text("No story")
        page.get_by_role("button", name="Sign out").click()
        assert page.evaluate("sessionStorage.length + localStorage.length") == 0

        enter_key(page, team.issue("operator"))
        look_up(theirs)
        expect(card(page, "Story")).to_contain_text("from template base")
        expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)


def test_it_says_what_does_not_answer(region, page):
    id = Sandbox.create(timeout=1800).sandbox_id
    worker = region.worker_of(id)
    sign_in(page, region, at=f"#/sandboxes/{id}")
    with region.stalled(worker):
        expect(card(page, "Story")).to_contain_text(f"worker {worker} did not answer")
        expect(card(page, "Memory on the host")).to_contain_text("Usedunknown")
    expect(card(page, "Story").get_by_role("alert")).to_have_count(0)

    go(page, "Overview")
    with region.stalled("control-1"), region.stalled("control-2"):
        page.reload()
        expect(card(page, "Control nodes").locator("tbody tr")).to_have_count(3)
        picture(page, "leaderless")


@contextmanager
def timed(what):
    """Prints how long it took, which `pytest -s` shows. Nothing is judged by it."""
    start = time.monotonic()
    yield
    print(f"{what}: {(time.monotonic() - start) * 1000:.0f} ms")


def test_ten_thousand_sandboxes_cost_few_elements_and_few_requests(binary, scratch, page):
    def numbered(key, count):
        return [{key: f"{number:03}"} for number in range(count)]

    def is_small():
        return page.locator("*").count() < 2000

    with running_simulated_region(binary, scratch) as simulated:
        roots = simulated.fork(None, numbered("job", 10))
        for plan in [plan for root in roots for plan in simulated.fork(root, numbered("plan", 9))]:
            (*_, deepest) = simulated.fork(plan, numbered("try", 109))
        for metadata in numbered("depth", 90):
            (deepest,) = simulated.fork(deepest, [metadata])

        asked, count = [], page.locator(".count")
        page.goto(f"{simulated.url}/console/#/sandboxes")
        expect(page.get_by_label("API key")).to_be_visible()
        page.on("request", lambda request: asked.append(urlsplit(request.url).path))
        with timed("from signing in to the first rows"):
            enter_key(page, simulated.key)
            rows(page).first.wait_for()
        with timed("from there to the last"):
            expect(page.get_by_role("status")).to_have_text("live")
        expect(count).to_have_text("10,000 sandboxes")
        assert is_small()
        with timed("scrolling to the end"):
            page.get_by_role("grid").press("End")
            expect(page.locator("[aria-rowindex='10001']")).to_be_in_viewport()
        assert is_small()
        with timed("searching"):
            page.get_by_label("Search").fill("job=003 try=042")
            expect(count).to_have_text("9 of 10,000 sandboxes")
        with timed("opening the tree"):
            go(page, "Fork tree")
            expect(page.get_by_role("treegrid")).to_have_attribute("aria-rowcount", "10001")
        assert is_small()
        page.get_by_label("Search").fill(deepest)
        page.get_by_role("treegrid").press("End")
        expect(row(page, deepest)).to_contain_text("generation 92")
        picture(page, "deep")
        go(page, "Sandboxes")
        assert asked.count("/v2/sandboxes") == 10 and len(asked) < 20, asked

        # Changes cost no second listing, nor does a gateway that is away for a while.
        asked.clear()
        simulated.fork(roots[0], numbered("late", 500))
        with timed("showing a fork of 500"):
            expect(count).to_have_text("10,500 sandboxes")
        simulated.stop_gateway()
        expect(page.get_by_role("status")).to_have_text("reconnecting")
        simulated.fork(roots[0], numbered("missed", 1))
        simulated.start_gateway()
        expect(count).to_have_text("10,501 sandboxes")
        killed = simulated.http.delete(f"/sandboxes/{roots[1]}/tree").json()["killed"]
        expect(count).to_have_text(f"{10_501 - len(killed):,} sandboxes")
        assert asked.count("/v2/sandboxes") == 2 and set(asked) == {"/v2/sandboxes", "/events"}
        expect(page.get_by_role("alert")).to_have_count(0)

        go(page, "Overview")
        expect(card(page, "Workers").locator("tbody tr")).to_have_count(WORKERS)
        assert is_small()
        picture(page, "crowd")
