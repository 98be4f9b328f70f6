# Makes what the deployment test boots its hosts from, out of this machine's apt sources:
#   FOLDER/root    a Debian with systemd and SSH, as a provider would hand it over
#   FOLDER/mirror  an apt source with what the deployment page installs, for hosts with no route out
#
# Usage: sh blank-host.sh FOLDER, as root.
set -eu
umask 022
folder=$1
suggested=$(sed -n 's/^Suggests://p' "$(dirname "$0")/package/debian/control" | tr -d ,)
work=$folder.partial
rm -rf "$work"
mkdir -p "$work/mirror/partial" "$work/lists/partial"
cd "$work"

. /etc/os-release
# A broken third-party source fails the update, though Debian's own were fetched.
apt-get update -qq || true
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
# shellcheck disable=SC2016
apt-get indextargets --format "deb [signed-by=$keyring] "'$(REPO_URI) $(RELEASE) main' \
    "Origin: Debian" "Created-By: Packages" "Component: main" |
    grep -E " $VERSION_CODENAME(-updates|-security)? main" | sort -u >sources.list
apt-config dump --no-empty Acquire Dir::Bin::Methods | grep -v IndexTargets >apt.conf

unshare --mount --pid --fork mmdebstrap --quiet --mode=root --variant=apt --aptopt="$work/apt.conf" \
    --include=dbus,openssh-server,systemd-sysv --dpkgopt=force-unsafe-io \
    "$VERSION_CODENAME" root - <sources.list

apt() {
    apt-get -qq -oAPT::Sandbox::User=root -oDir::State::Lists="$work/lists" -oDir::Cache="$work/lists" \
        -oDir::Cache::Archives="$work/mirror" -oDir::State::Status="$work/root/var/lib/dpkg/status" \
        -oDir::Etc::SourceList="$work/sources.list" -oDir::Etc::SourceParts=- "$@"
}
apt update
# shellcheck disable=SC2086
apt install --download-only --no-install-recommends ca-certificates prometheus $suggested
(cd mirror && dpkg-scanpackages . >Packages)

rm -rf lists sources.list apt.conf root/etc/apt/sources.list.d/* root/etc/apt/apt.conf.d/99mmdebstrap
echo "deb [trusted=yes] file:/srv/mirror ./" >root/etc/apt/sources.list
mkdir root/srv/mirror
rm -f root/etc/hostname
: >root/etc/resolv.conf
: >root/etc/machine-id
mv "$work" "$folder"
