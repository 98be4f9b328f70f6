"""The region under test: its hosts, their network and the way to the store."""
