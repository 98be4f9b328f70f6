#!/bin/sh
set -eu
nginx -e stderr -c /etc/browser/nginx.conf
# The sandbox is its sandbox. It asks nothing of the internet until it is told to.
exec chromium --headless=new --no-sandbox --disable-gpu --no-first-run \
    --disable-background-networking --disable-component-update --disable-sync \
    --remote-debugging-port=9223 --user-data-dir="$HOME/.browser" about:blank
