"""The web console's files, and its logic. `long_console.py` uses it in a browser."""

import subprocess

from paths import CHECKOUT, JAVASCRIPT

SOURCE = CHECKOUT / "crates/console/web"
TYPES = {".html": "text/html", ".css": "text/css", ".svg": "image/svg", ".js": "text/javascript"}


def test_every_file_is_served_with_no_key_and_a_strict_policy(region):
    url = region.env["E2B_API_URL"] + "/console"
    page = region.http.get(url, follow_redirects=True)
    assert page.text == (SOURCE / "index.html").read_text()
    for file in SOURCE.rglob("*.*"):
        answer = region.http.get(f"{url}/{file.relative_to(SOURCE)}")
        if file.suffix == ".ts":
            assert answer.status_code == 404
            continue
        assert answer.text == file.read_text(), f"lib.rs must list {file}"
        assert answer.headers["Content-Type"].startswith(TYPES[file.suffix])
        policy = answer.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
    for tag, status in [(page.headers["ETag"], 304), ('"of another release"', 200)]:
        assert region.http.get(url + "/", headers={"If-None-Match": tag}).status_code == status
    assert region.http.get(url + "/..%2fsrc%2flib.rs").status_code == 404


def test_the_terminal_the_tree_and_the_event_reader():
    command = ["node", "--test", "--test-reporter=spec", "console.test.js"]
    subprocess.run(command, cwd=JAVASCRIPT, check=True)
