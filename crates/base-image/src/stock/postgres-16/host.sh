# PostgreSQL 16 from conda-forge, since a Debian release has only one version, and not always that.
set -eu
umask 022
"${MICROMAMBA:?this needs micromamba on PATH: see https://mamba.readthedocs.io}" create --yes --quiet \
    --override-channels --channel=conda-forge --always-copy --root-prefix="$PWD/mamba" \
    --prefix="$PWD/root/opt/postgres" --relocate-prefix=/opt/postgres postgresql=16
rm -rf root/opt/postgres/share/doc root/opt/postgres/share/man root/opt/postgres/conda-meta
tar --create --file=out/layer.tar --owner=0 --group=0 -C root opt/postgres
