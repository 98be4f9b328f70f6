#!/bin/sh
# Gives each kernel this sandbox's variables. One that finds itself in a new sandbox reseeds.
export -p >/run/interpreter/variables
for kernel in /run/interpreter/pid-*; do
    # A process that has no use for this signal ignores it, so a stale file does no harm.
    kill -s URG "${kernel##*-}" 2>/dev/null || true
done
