"""The links of the README and docs/, followed as a forge that renders Markdown would."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from paths import CHECKOUT

README = CHECKOUT / "README.md"
PAGES = [README, *sorted((CHECKOUT / "docs").rglob("*.md"))]


@cache
def tokens(page: Path):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page: Path) -> list[str]:
    spans = [span for block in tokens(page) for span in block.children or []]
    targets = [span.attrs.get("href") or span.attrs.get("src") for span in spans]
    return [target for target in targets if target and not urlsplit(target).scheme]


def anchors(page: Path) -> set[str]:
    seen, found = Counter(), set()
    for opening, heading in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(span.content for span in heading.children)
            anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
            seen[anchor] += 1
    return found


def destination(page: Path, link: str) -> Path:
    path = unquote(urlsplit(link).path)
    return (page.parent / path).resolve() if path else page


def broken(page: Path) -> list[str]:
    def resolves(link):
        target, anchor = destination(page, link), urlsplit(link).fragment
        if anchor:
            return target.is_file() and anchor in anchors(target)
        return target.exists()

    return [link for link in links(page) if not resolves(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_every_link_and_anchor_resolves(page):
    assert broken(page) == []


def test_the_readme_links_to_every_page():
    linked = {destination(README, link) for link in links(README)}
    assert [page.name for page in PAGES[1:] if page not in linked] == []


def test_a_missing_file_or_heading_is_noticed(scratch):
    page = scratch / "page.md"
    page.write_text(
        "# A `node`'s keys\n\n```sh\n# comment\n```\n\n"
        "[a](#a-nodes-keys) [b](page.md#comment) ![c](gone.png) `[d](code.md)`\n"
    )
    assert broken(page) == ["page.md#comment", "gone.png"]
