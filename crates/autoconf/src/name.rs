//! Domain names in the wire format of DNS (RFC 1035, section 3.1).

const MAX_LABEL: usize = 63;
const MAX_NAME: usize = 253;
/// Marks two bytes as the offset of an earlier copy of the rest of the name.
const POINTER: u16 = 0xc000;

/// Why text cannot be sent as a domain name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NameError {
    /// The name is empty, starts with a dot, or has two in a row.
    #[error("expected a name such as vm.example.org, with text before each dot")]
    EmptyLabel,
    /// A part between dots is too long.
    #[error("expected at most {MAX_LABEL} bytes between dots")]
    LongLabel,
    /// The whole name is too long.
    #[error("expected a name of at most {MAX_NAME} bytes")]
    LongName,
}

/// Checks that `name` fits the wire format. One final dot is allowed.
pub fn check_name(name: &str) -> Result<(), NameError> {
    if without_final_dot(name).len() > MAX_NAME {
        return Err(NameError::LongName);
    }
    labels(name).try_for_each(|label| match label.len() {
        0 => Err(NameError::EmptyLabel),
        1..=MAX_LABEL => Ok(()),
        _ => Err(NameError::LongLabel),
    })
}

fn without_final_dot(name: &str) -> &str {
    name.strip_suffix('.').unwrap_or(name)
}

fn labels(name: &str) -> impl Iterator<Item = &str> {
    without_final_dot(name).split('.')
}

/// `name` as labels with their lengths, if it is valid.
pub(crate) fn encode(name: &str) -> Option<Vec<u8>> {
    check_name(name).ok()?;
    let mut wire = Vec::new();
    for label in labels(name) {
        wire.push(label.len() as u8);
        wire.extend(label.as_bytes());
    }
    wire.push(0);
    Some(wire)
}

/// As many of `names` as fit in `room` bytes, end to end.
pub(crate) fn encode_list(names: &[String], room: usize) -> Vec<u8> {
    join(names, room, |_, name| name)
}

/// Like [`encode_list`], with repeated endings replaced by pointers.
pub(crate) fn compress_list(names: &[String], room: usize) -> Vec<u8> {
    join(names, room, compress)
}

fn join(names: &[String], room: usize, shorten: fn(&[u8], Vec<u8>) -> Vec<u8>) -> Vec<u8> {
    let mut list = Vec::new();
    for name in names.iter().filter_map(|name| encode(name)) {
        let name = shorten(&list, name);
        if list.len() + name.len() <= room {
            list.extend(name);
        }
    }
    list
}

/// Replaces the longest ending of `name` that `earlier` spells out.
fn compress(earlier: &[u8], mut name: Vec<u8>) -> Vec<u8> {
    let mut start = 0;
    while let Some(ending @ [label_len @ 1..=u8::MAX, ..]) = name.get(start..) {
        if let Some(offset) = earlier.windows(ending.len()).position(|w| w == ending) {
            name.truncate(start);
            name.extend((POINTER | offset as u16).to_be_bytes());
            break;
        }
        start += 1 + usize::from(*label_len);
    }
    name
}
