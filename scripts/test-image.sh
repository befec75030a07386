#!/bin/sh
# Builds the image and runs it, with no Docker engine and no registry. It needs root, buildah and
# debootstrap, which makes a Debian with Python to stand in for the base image.
set -eu
pytest=$1
shift

folder=$(mktemp -d)
trap 'rm -rf --one-file-system "$folder"' EXIT
printf '[storage]\ndriver = "vfs"\ngraphroot = "%s/images"\nrunroot = "%s/run"\n' \
  "$folder" "$folder" >"$folder/storage.conf"
export CONTAINERS_STORAGE_CONF="$folder/storage.conf" BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker

base=$(buildah from scratch)
root=$(buildah mount "$base")
debootstrap --variant=minbase --include=python3-venv,python3-pip,python-is-python3,ca-certificates \
  bookworm "$root" >/dev/null
rm -r "$root"/var/cache/apt/archives

# Downloads go the way that this machine's do, through any mirror or proxy that it trusts.
cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/"
for name in $(env | grep -oE '^(HF_HUB_[A-Z_]+|HF_ENDPOINT|PIP_(CERT|INDEX_URL)|SSL_CERT_FILE)=' | tr -d =); do
  buildah config --env "$name=$(printenv "$name")" "$base"
done
buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$base"
buildah commit --quiet --rm "$base" python-base

PYTHON_IMAGE=localhost/python-base "$pytest" tests/deploy/test_image.py "$@"
