#!/bin/sh
# It starts and restarts nothing: a region is upgraded a node at a time, when its operator chooses.
set -eu
if [ "$1" = configure ]; then
    systemd-sysusers forkyard.conf
    if [ -d /run/systemd/system ]; then
        systemctl daemon-reload
    fi
fi
