"""The code interpreter: Jupyter kernels behind the routes of E2B's and PandaStack's SDKs."""

from pathlib import Path

RUN = Path("/run/interpreter")
CHART = "application/vnd.forkyard.chart+json"
TABLE = "application/vnd.forkyard.table+json"
