//! ClientHellos.

pub(crate) fn vector(size: usize, content: &[u8]) -> Vec<u8> {
    [&content.len().to_be_bytes()[8 - size..], content].concat()
}

pub(crate) fn server_name(names: &[&str]) -> Vec<u8> {
    let entries = names
        .iter()
        .flat_map(|name| [vec![0], vector(2, name.as_bytes())].concat());
    [
        vec![0, 0],
        vector(2, &vector(2, &entries.collect::<Vec<_>>())),
    ]
    .concat()
}

/// A ClientHello whose `extensions` follow a large key share, in records of `fragment` bytes.
pub(crate) fn hello(extensions: &[u8], fragment: usize) -> Vec<u8> {
    let extensions = [&[0, 51], &vector(2, &[7; 1300])[..], extensions].concat();
    let fields = [
        vec![3; 34],
        vector(1, &[1; 32]),
        vector(2, &[0x13, 1]),
        vector(1, &[0]),
        vector(2, &extensions),
    ];
    let message = [vec![1], vector(3, &fields.concat())].concat();
    let records = message.chunks(fragment);
    records
        .flat_map(|part| [vec![22, 3, 1], vector(2, part)].concat())
        .collect()
}

pub(crate) fn hello_for(name: &str) -> Vec<u8> {
    hello(&server_name(&[name]), 16384)
}
