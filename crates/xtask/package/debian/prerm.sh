#!/bin/sh
# Removal ends this host's nodes and sandboxes. Its configs and its data stay.
set -eu
if [ "$1" = remove ]; then
    systemctl disable forkyard.target
    if [ -d /run/systemd/system ]; then
        systemctl stop forkyard.target 'forkyard-*.service'
        # The pager, and its VMMs with it. This fails if there is none.
        systemctl kill --signal=KILL forkyard-worker.service 2>/dev/null || true
    fi
fi
