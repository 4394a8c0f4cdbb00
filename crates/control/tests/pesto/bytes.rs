//! The C implementation's messages, spelled out without the crate's help.

pub(crate) const HELLO: &[u8] = b"basil:s\0\0\0\0\x02\0\0\0\x80\0\0\0\x10";

const ANY: &[u8; 16] = &[0; 16];

fn rule(listen: &[u8; 16], target: &[u8; 16], interface: &str, rest: [u8; 8]) -> Vec<u8> {
    [
        listen,
        target,
        format!("{interface:\0<16}").as_bytes(),
        &rest,
    ]
    .concat()
}

/// `-t 2222:22`
pub(crate) fn ssh() -> Vec<u8> {
    rule(ANY, ANY, "", [0x08, 0xae, 0x08, 0xae, 0, 22, 6, 1])
}

/// `-u 192.0.2.1%eth0/53-54:10.0.0.2/5353-5354`
pub(crate) fn dns() -> Vec<u8> {
    let listen = b"\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x01";
    let target = b"\0\0\0\0\0\0\0\0\0\0\xff\xff\x0a\0\0\x02";
    rule(listen, target, "eth0", [0, 53, 0, 54, 0x14, 0xe9, 17, 0])
}

/// `-T auto,~256-65535`
pub(crate) fn automatic() -> Vec<u8> {
    rule(ANY, ANY, "lo", [0, 1, 0, 255, 0, 1, 6, 7])
}

/// pasta's greeting, with the three rules above.
pub(crate) fn greeting() -> Vec<u8> {
    let [host, splice] = ["HOST", "SPLICE"].map(|name| format!("{name:\0<128}").into_bytes());
    let inbound = [
        &[1][..],
        &host,
        &[0, 0, 0, 0x3f, 0, 0, 0, 2],
        &ssh(),
        &dns(),
    ]
    .concat();
    let outbound = [
        &[3][..],
        &splice,
        &[0, 0, 0, 0x1f, 0, 0, 0, 1],
        &automatic(),
    ]
    .concat();
    [HELLO, &inbound, &outbound, &[0]].concat()
}

pub(crate) fn update(tables: &[(u8, &[Vec<u8>])]) -> Vec<u8> {
    let mut message = Vec::new();
    for (id, rules) in tables {
        message.extend([*id, 0, 0, 0, rules.len() as u8]);
        message.extend(rules.concat());
    }
    message.push(0);
    message
}
