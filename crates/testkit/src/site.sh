# Makes a certificate, and in `root` the files that `site.rs` lists.
PATH=/usr/bin
mkdir -p root/simple/tiny root/crates/ti/ny tiny-1.0.dist-info tiny-1.0.0/src
touch requests
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out certificate.pem \
    -subj /CN=lab -addext 'subjectAltName=DNS:example.org,DNS:*.example.org,DNS:example.com'
echo hello >root/hello

git init -q -b main source
cp root/hello source
git -C source add hello
git -C source -c user.name=lab -c user.email=lab@example.org commit -qm hello
git clone -q --bare source root/tiny.git

printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n' >tiny-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >tiny-1.0.dist-info/WHEEL
python3 -m zipfile -c root/tiny-1.0-py3-none-any.whl tiny-1.0.dist-info
echo '<!DOCTYPE html><a href="https://files.example.org/tiny-1.0-py3-none-any.whl">tiny</a>' >root/simple/tiny/index.html

printf '[package]\nname = "tiny"\nversion = "1.0.0"\n' >tiny-1.0.0/Cargo.toml
touch tiny-1.0.0/src/lib.rs
tar -czf root/tiny-1.0.0.crate tiny-1.0.0
echo '{"dl": "https://files.example.org/{crate}-{version}.crate"}' >root/crates/config.json
printf '{"name": "tiny", "vers": "1.0.0", "deps": [], "features": {}, "cksum": "%.64s"}\n' \
    "$(sha256sum root/tiny-1.0.0.crate)" >root/crates/ti/ny/tiny
