//! Giving the pages of an idle buffer back.

/// A multiple of every page size.
const ALIGNMENT: usize = 64 << 10;

/// Returns most of `buffer`'s memory to the kernel until it is next used. Its contents are lost.
pub fn release_pages(buffer: &mut [u8]) {
    let head = buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
    let rest = buffer.get_mut(head..).unwrap_or_default();
    let len = rest.len() - rest.len() % ALIGNMENT;
    // SAFETY: these whole pages are lent to us alone, and any bytes are valid in them.
    // A failure only leaves them resident.
    unsafe { libc::madvise(rest.as_mut_ptr().cast(), len, libc::MADV_DONTNEED) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pages_inside_the_buffer_are_released() {
        let mut memory = vec![1; 5 * ALIGNMENT];
        let (start, end) = (1000, 4 * ALIGNMENT);
        release_pages(&mut memory[start..end]);
        release_pages(&mut memory[..10]);
        assert!(!memory[..start].contains(&0) && !memory[end..].contains(&0));
        assert!(memory.iter().filter(|byte| **byte == 0).count() >= 2 * ALIGNMENT);
    }
}
