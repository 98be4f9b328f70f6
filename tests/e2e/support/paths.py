"""Where the tests find the checkout's files."""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[3]
SUPPORT = CHECKOUT / "tests/e2e/support"
JAVASCRIPT = CHECKOUT / "tests/e2e/javascript"
