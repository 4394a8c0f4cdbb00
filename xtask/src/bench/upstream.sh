# Unpacks the passt package of Debian unstable into the folder $1, and installs nothing but patchelf.
# Its programs need a newer C library than this system may have, so they get the one of unstable.
set -euo pipefail
umask 022
target=$1
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT

type -P patchelf >/dev/null || apt-get -qq install --yes patchelf >/dev/null
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror:-http://deb.debian.org/debian} sid main" >"$work/sources.list"
mkdir -p "$work/lists/partial"
cat >"$work/apt.conf" <<END
Dir::Etc::SourceList "$work/sources.list";
Dir::Etc::SourceParts "$work/none";
Dir::State::Lists "$work/lists";
Dir::State::Status "/dev/null";
Dir::Cache "$work";
APT::Sandbox::User "root";
END
cd "$work"
apt-get -qq -c apt.conf update
apt-get -qq -c apt.conf download passt libc6

rm -rf "$target"
for package in *.deb; do
    dpkg-deb --extract "$package" "$target"
done
loader=$(find "$target" -type f -name 'ld-linux*.so*' -print -quit)
for program in "$target"/usr/bin/pas{st,ta}*; do
    patchelf --set-interpreter "$loader" --force-rpath --set-rpath "${loader%/*}" "$program"
done
