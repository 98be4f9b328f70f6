"""What the cases share: regions, bare VMMs, guests, and the figures that they give."""
