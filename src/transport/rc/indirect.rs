//! One key for many MRs, on a NIC that has shown with real bytes that such keys work. Any cold
//! thread may make one.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::VerbsNic;
use super::loopback::{Loopback, compare, pattern, store};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::batch::{Batch, Piece};
use crate::sync::lock;
use crate::sys::os::memory::Mapping;
use crate::sys::verbs::provider::MemoryKey;
use crate::sys::verbs::work::{Access, Segment};
use crate::transport::{Direction, Keyed, Registration, Source};

/// Of one key. Longer lists become keys of keys.
const MAX_ENTRIES: usize = 1024;
/// mlx5 takes 2 GiB at most.
const MAX_ENTRY_BYTES: u64 = 1 << 30;

/// Indirect keys have addresses above every pointer, and none is given out twice. So an address
/// with a key that is not its own fails, and never leads to other bytes.
const ADDRESSES: std::ops::Range<u64> = 1 << 58..1 << 63;

/// A range of an MR, and its length.
type Part = (Keyed, u64);

/// See [`Nic::indirect_key`](crate::transport::Nic::indirect_key).
///
/// # Safety
///
/// As there.
pub(super) unsafe fn indirect_key(
    nic: &Arc<VerbsNic>,
    parts: &[Part],
    access: Access,
) -> Option<Registration> {
    if !nic.settings.indirect_keys || !has_indirect_keys(nic) {
        return None;
    }
    let note = |error: &Error| tracing::info!(%error, "this region has a key for each segment");
    // SAFETY: The caller's promise is passed on.
    unsafe { join(nic, parts, access) }.inspect_err(note).ok()
}

/// The first call that finds the port active, and memory to lock, settles it.
fn has_indirect_keys(nic: &Arc<VerbsNic>) -> bool {
    let mut verdict = lock(&nic.has_indirect_keys);
    if verdict.is_none()
        && let Err(error) = check(nic).inspect(|()| *verdict = Some(true))
    {
        const OUTCOME: &str = "regions have a key for each segment";
        match error.kind() {
            ErrorKind::Connect | ErrorKind::LockedMemory | ErrorKind::OutOfMemory => {
                tracing::debug!(nic = nic.name(), %error, "for now {OUTCOME}");
                return false;
            }
            ErrorKind::Unsupported => tracing::debug!(nic = nic.name(), %error, "{OUTCOME}"),
            _ => tracing::warn!(nic = nic.name(), %error, "{OUTCOME}"),
        }
        *verdict = Some(false);
    }
    *verdict == Some(true)
}

/// A key, and those that it points to. A NIC refuses to destroy these first.
struct Tree {
    top: Box<dyn MemoryKey>,
    _below: Vec<Box<dyn MemoryKey>>,
}

impl MemoryKey for Tree {
    fn local(&self) -> u32 {
        self.top.local()
    }

    fn remote(&self) -> u32 {
        self.top.remote()
    }
}

/// # Safety
///
/// As for [`indirect_key`].
unsafe fn join(nic: &VerbsNic, parts: &[Part], access: Access) -> Result<Registration> {
    let make = |entries: &[Segment]| {
        let len = entries.iter().map(|entry| u64::from(entry.len)).sum();
        let address = reserve(len).filter(|_| entries.len() <= MAX_ENTRIES);
        let address = address.ok_or_else(|| io::Error::other("it would be too long"))?;
        // SAFETY: The caller keeps the MRs, and a tree the keys between.
        let key = unsafe { nic.device.clone().indirect_key(address, entries, access) }?;
        io::Result::Ok(((Keyed { address, key: key.local() }, len), key))
    };
    let tree = || {
        let (mut list, mut below) = (entries(parts), Vec::new());
        if list.len() > MAX_ENTRIES {
            let made = list.chunks(MAX_ENTRIES).map(make);
            let parts: Vec<_>;
            (parts, below) = made.collect::<io::Result<_>>()?;
            list = entries(&parts);
        }
        let ((whole, _), top) = make(&list)?;
        Ok(Registration::new(whole.address, Box::new(Tree { top, _below: below })))
    };
    tree().map_err(|cause: io::Error| {
        let action = format_args!("make an indirect key on {}", nic.name());
        Error::new(ErrorKind::Unsupported, action, cause)
    })
}

fn entries(parts: &[Part]) -> Vec<Segment> {
    let cut = |&(Keyed { address, key }, len): &Part| {
        (0..len).step_by(MAX_ENTRY_BYTES as usize).map(move |at| {
            let len = (len - at).min(MAX_ENTRY_BYTES) as u32;
            Segment { address: address + at, len, key }
        })
    };
    parts.iter().flat_map(cut).collect()
}

fn reserve(len: u64) -> Option<u64> {
    static NEXT: AtomicU64 = AtomicU64::new(ADDRESSES.start);
    let len = len.checked_next_multiple_of(4096)?;
    let next = |address: u64| address.checked_add(len).filter(|end| ADDRESSES.contains(end));
    // Relaxed: a counter alone.
    NEXT.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next).ok()
}

/// Writes from one indirect key to another over a link to this NIC, and reads back. One is a key
/// of keys. The CPU looks at where each byte lies, and at the gaps between.
fn check(nic: &Arc<VerbsNic>) -> Result<()> {
    const LENGTHS: [[usize; 2]; 2] = [[3, 17], [2999, 1121]];
    const BYTES: usize = 10 * (MAX_ENTRIES + 6);
    const HALF: usize = 2 * BYTES;
    let memory = Mapping::anonymous(2 * HALF)?;
    let source = Source::Host { address: memory.span().ptr as u64, len: 2 * HALF as u64 };
    // SAFETY: The memory is reached only by pointer, and is dropped after its registration.
    let mr = unsafe { nic.register(source, true, true) }?;
    // Each side's pieces run down from the end of its half, with a byte between two.
    let pieces = [0, 1].map(|side| {
        let (mut pieces, mut at, mut left) = (Vec::new(), (side + 1) * HALF, BYTES);
        while left > 0 {
            let len = LENGTHS[side][pieces.len() % 2].min(left);
            (at, left) = (at - len - 1, left - len);
            pieces.push(at..at + len);
        }
        pieces
    });
    let key = |side: usize| {
        let Keyed { address, key } = mr.local();
        let part = |piece: &std::ops::Range<usize>| {
            (Keyed { address: address + piece.start as u64, key }, piece.len() as u64)
        };
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
        // SAFETY: The key is dropped before the MR.
        unsafe { join(nic, &Vec::from_iter(pieces[side].iter().map(part)), access) }
    };
    let (near, far) = (key(0)?, key(1)?);
    let mut links = Loopback::new(nic)?;

    let bytes = pattern(BYTES);
    let image = |sides: &[usize]| {
        let mut image = vec![0; 2 * HALF];
        for &side in sides {
            let places = pieces[side].iter().cloned().flatten();
            places.zip(&bytes).for_each(|(at, &byte)| image[at] = byte);
        }
        image
    };
    // The second starts inside an entry.
    let halves = [(0, 5001), (5001, BYTES as u64 - 5001)];
    let halves = halves.map(|(at, len)| Piece { source: at, destination: at, len });
    for (direction, from) in [(Direction::Write, 0), (Direction::Read, 1)] {
        const ACTION: &str = "move bytes through an indirect key";
        store(memory.span(), &image(&[from]));
        for half in halves {
            // SAFETY: The piece lies in both keys, which outlive the links.
            unsafe {
                let keys = [near.local(), far.remote()];
                links.transfer(ACTION, direction, Batch::single(half), keys, false)
            }?;
        }
        compare(ACTION, memory.span(), &image(&[0, 1]))?;
    }
    links.stop()
}

#[cfg(all(test, not(spinlane_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_part_longer_than_an_entry_takes_several() {
        let parts =
            [(Keyed { address: 7, key: 1 }, (5 << 30) + 3), (Keyed { address: 0, key: 2 }, 9)];
        let found = entries(&parts).into_iter().map(|it| (it.address, it.len, it.key));
        let whole = (0..5).map(|n| (7 + (n << 30), 1 << 30, 1));
        assert!(found.eq(whole.chain([(7 + (5 << 30), 3, 1), (0, 9, 2)])));
    }

    #[test]
    fn no_address_is_given_out_twice() {
        let [first, second] = [5000, 1].map(|len| reserve(len).unwrap());
        assert!(ADDRESSES.contains(&first) && first + 5000 <= second);
        assert_eq!([1 << 63, u64::MAX].map(reserve), [None; 2]);
    }
}
