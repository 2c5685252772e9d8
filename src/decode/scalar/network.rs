//! `inet`, `cidr`, `macaddr` and `macaddr8`.

use std::io::Write;
use std::net::Ipv6Addr;

use super::datum::{BadValue, Reader, exact};
use super::digits::{hex, push_integer, push_joined};

const IPV4: u8 = 2;
const IPV6: u8 = 3;

/// `cidr` shows its prefix length always, and `inet` only if it is not the whole address.
pub(super) fn print_address(
    datum: &[u8],
    is_cidr: bool,
    out: &mut Vec<u8>,
) -> Result<(), BadValue> {
    let mut reader = Reader(datum);
    let [family, prefix_bits] = reader.array()?;
    match (family, prefix_bits) {
        (IPV4, ..=32) => push_ipv4(exact(reader.0)?, out),
        (IPV6, ..=128) => push_ipv6(exact(reader.0)?, out),
        _ => return Err(BadValue::new("the stored address has a bad family or prefix length")),
    }
    if is_cidr || usize::from(prefix_bits) != 8 * reader.0.len() {
        out.push(b'/');
        push_integer(prefix_bits, out);
    }
    Ok(())
}

fn push_ipv4(octets: [u8; 4], out: &mut Vec<u8>) {
    push_joined(octets, b'.', out, push_integer);
}

fn push_ipv6(octets: [u8; 16], out: &mut Vec<u8>) {
    let address = Ipv6Addr::from(octets);
    match address.to_bits() {
        // PostgreSQL keeps the dotted form of IPv4-compatible addresses, which RFC 5952 dropped.
        low @ 0x1_0000..=0xffff_ffff => {
            out.extend_from_slice(b"::");
            push_ipv4((low as u32).to_be_bytes(), out);
        }
        _ => write!(out, "{address}").expect("a vector takes any write"),
    }
}

pub(super) fn print_mac<const N: usize>(octets: [u8; N], out: &mut Vec<u8>) {
    push_joined(octets, b':', out, |octet, out| out.extend_from_slice(&hex(octet)));
}
