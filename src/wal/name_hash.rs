//! The hash under which PostgreSQL's catalog cache files a relation's name.

use super::Oid;

/// As `CatalogCacheComputeHashValue` gives it for the keys of `RELNAMENSP`.
pub fn of_relation(name: &str, schema: Oid) -> u32 {
    hash_bytes(name.as_bytes()) ^ murmurhash32(schema.0).rotate_left(8)
}

pub(super) fn murmurhash32(key: u32) -> u32 {
    let hash = (key ^ key >> 16).wrapping_mul(0x85EB_CA6B);
    let hash = (hash ^ hash >> 13).wrapping_mul(0xC2B2_AE35);
    hash ^ hash >> 16
}

/// Bob Jenkins's lookup3, with PostgreSQL's seed and its way of taking the last bytes.
fn hash_bytes(key: &[u8]) -> u32 {
    let mut state = [0x9E37_79B9_u32.wrapping_add(key.len() as u32).wrapping_add(3_923_095); 3];
    let add = |state: &mut [u32; 3], block: [u8; 12]| {
        let words: [u32; 3] = zerocopy::transmute!(block);
        *state = [0, 1, 2].map(|at| state[at].wrapping_add(words[at]));
    };
    let (blocks, tail) = key.as_chunks::<12>();
    for &block in blocks {
        add(&mut state, block);
        for (round, bits) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
            let [a, b, c] = [0, 1, 2].map(|at| (round + at) % 3);
            state[a] = state[a].wrapping_sub(state[c]) ^ state[c].rotate_left(bits);
            state[c] = state[c].wrapping_add(state[b]);
        }
    }
    // The third word's lowest byte stays free.
    let mut last = [0; 12];
    tail.iter().enumerate().for_each(|(at, &byte)| last[at + at / 8] = byte);
    add(&mut state, last);
    for (round, bits) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let [b, c] = [1, 2].map(|at| (round + at) % 3);
        state[c] = (state[c] ^ state[b]).wrapping_sub(state[b].rotate_left(bits));
    }
    state[2]
}
