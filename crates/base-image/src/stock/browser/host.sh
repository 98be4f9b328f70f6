# Debian with Chromium, and nginx to stand in front of it.
export codename="$1"
. ./debian.sh

bootstrap --include=chromium,fonts-liberation,fonts-noto-color-emoji,nginx-light
set_up_guest
pack
