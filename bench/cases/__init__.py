"""The measurements. Each takes turns between Forkyard and what it is compared with."""
