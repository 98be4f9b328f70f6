# Unpacks Node.js and npm from Debian's testing suite into a folder, without installing them.
#
# Usage: sh node.sh FOLDER, as root.
#
# Debian's stable releases have a Node.js that is too old for E2B's SDK. The newer one needs that
# suite's libraries and looks for its own modules in /usr, so FOLDER/bin has wrappers that run it
# with the unpacked /usr mounted over the host's.
set -eu
folder=$1
work=$folder.partial
rm -rf "$work" "$folder"
mkdir -p "$work/bin"

# A broken third-party source fails the update, though Debian's own were fetched.
apt-get update -qq || true
# shellcheck disable=SC2016
archive=$(apt-get indextargets --format '$(REPO_URI)' "Origin: Debian" "Label: Debian" | head -n 1)
apt-config dump --no-empty Acquire Dir::Bin::Methods | grep -v IndexTargets >"$work/apt.conf"
mmdebstrap --quiet --variant=extract --aptopt="$work/apt.conf" --include=coreutils,dash,nodejs,npm \
    testing "$work/root" "deb $archive testing main"

for program in node npm; do
    cat >"$work/bin/$program" <<WRAPPER
#!/bin/sh
exec bwrap --dev-bind / / --ro-bind "\$(dirname "\$0")/../root/usr" /usr --setenv PATH /usr/bin \\
    --die-with-parent /usr/bin/$program "\$@"
WRAPPER
    chmod +x "$work/bin/$program"
done
chown -R --no-dereference --reference="$work/.." "$work"
mv "$work" "$folder"
