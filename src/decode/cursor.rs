//! Appends short pieces to a buffer, with the position in a register.
//!
//! A `Vec` stores its length after each piece and loads it for the next, which costs more than the
//! pieces do. A cursor avoids that only while all that takes `&mut OutputCursor` is inlined.

/// While it lives, `start` and `capacity` are the buffer's, and `length` bytes are initialised.
pub struct OutputCursor<'a> {
    buffer: &'a mut Vec<u8>,
    start: *mut u8,
    length: usize,
    capacity: usize,
}

impl<'a> OutputCursor<'a> {
    #[inline(always)]
    pub fn new(buffer: &'a mut Vec<u8>) -> Self {
        let (start, length, capacity) = (buffer.as_mut_ptr(), buffer.len(), buffer.capacity());
        Self { buffer, start, length, capacity }
    }

    #[inline(always)]
    pub fn position(&self) -> usize {
        self.length
    }

    #[inline(always)]
    pub fn put<const N: usize>(&mut self, bytes: &[u8; N]) {
        self.put_prefix(bytes, N);
    }

    /// Appends the first `count` bytes. A copy of fixed size is a few moves, and any other a call.
    #[inline(always)]
    pub fn put_prefix<const N: usize>(&mut self, bytes: &[u8; N], count: usize) {
        if self.capacity - self.length < N {
            std::hint::cold_path();
            self.lend(|buffer| buffer.reserve(N));
        }
        // SAFETY: the buffer has room for `N` bytes after `length`, and bytes need no alignment.
        unsafe { self.start.add(self.length).cast::<[u8; N]>().write(*bytes) };
        self.length += count.min(N);
    }

    #[inline(always)]
    pub fn put_slice(&mut self, bytes: &[u8]) {
        self.lend(|buffer| buffer.extend_from_slice(bytes));
    }

    /// Gives the buffer to code that is not inlined.
    #[inline(always)]
    pub fn lend<T>(&mut self, work: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        self.settle();
        // If `work` panics, nothing may trust what the buffer was.
        (self.length, self.capacity) = (0, 0);
        let result = work(self.buffer);
        (self.start, self.length, self.capacity) =
            (self.buffer.as_mut_ptr(), self.buffer.len(), self.buffer.capacity());
        result
    }

    #[inline(always)]
    fn settle(&mut self) {
        // SAFETY: `length` is within the capacity, and grows only over bytes that were written.
        unsafe { self.buffer.set_len(self.length) };
    }
}

impl Drop for OutputCursor<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.settle();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_appends_what_a_vec_would_whatever_the_room() {
        for capacity in 0..40 {
            let (mut written, mut expected) = (Vec::with_capacity(capacity), Vec::<u8>::new());
            let mut cursor = OutputCursor::new(&mut written);
            for count in 0..12 {
                cursor.put_prefix(b"abcdefgh", count);
                expected.extend(b"abcdefgh".iter().take(count));
                cursor.lend(|buffer| *buffer = [buffer.as_slice(), b"+"].concat());
                cursor.put(b"<>");
                expected.extend(b"+<>");
                assert_eq!(cursor.position(), expected.len());
            }
            drop(cursor);
            assert_eq!(written, expected);
        }
    }
}
