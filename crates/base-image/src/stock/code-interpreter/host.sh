# A Jupyter kernel and the usual libraries, from the host's pip, for the Python that `base` has.
export codename="$1"
. ./debian.sh

# Another system's Python would get and compile them for itself. So, in this mount namespace alone,
# Debian's programs take the place of the host's, whose settings for pip and the network stay.
if ! grep -qx "VERSION_CODENAME=$codename" /etc/os-release; then
    bootstrap --include=python3-venv
    mount --rbind /usr/local "${root:?}/usr/local"
    mount --rbind "$root/usr" /usr
fi
python3 -m venv tools || { echo 'this needs `apt-get install python3-venv`' >&2; exit 1; }
packages=usr/local/lib/python$(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')/dist-packages

# From 2.4 on, numpy needs more of a processor than an emulated guest has.
tools/bin/pip install --quiet --no-cache-dir --only-binary=:all: --target="root/$packages" \
    ipykernel==6.31.0 matplotlib==3.10.9 numpy==2.3.5 pandas==2.3.3 pip
rm -r "root/${packages:?}/bin"
find "root/$packages" -type d -name tests -prune -exec rm -r {} +
mkdir root/usr/local/bin
printf '#!/bin/sh\nexec python3 -m pip "$@"\n' >root/usr/local/bin/pip
chmod 755 root/usr/local/bin/pip
tar --create --file=out/layer.tar --owner=0 --group=0 -C root "$packages" usr/local/bin/pip
