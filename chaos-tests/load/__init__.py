"""The clients, and what they remember of the answers."""
