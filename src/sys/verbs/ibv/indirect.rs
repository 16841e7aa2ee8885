//! mlx5's indirect keys, which lay ranges of other keys end to end. Any cold thread may make one.
//!
//! The entries travel in the firmware command that makes the key, through DEVX. Binding them with a
//! UMR would take a QP, hold a few dozen at most, and in rdma-core 44 add their lengths in 32 bits.

use std::ffi::c_void;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use super::context::created;
use super::domain::Domain;
use super::mlx5dv::{Devx, Mlx5};
use crate::sys::verbs::provider::MemoryKey;
use crate::sys::verbs::work::{Access, Segment};

const CREATE_MKEY: u32 = 0x200;
const ACCESS_MODE_KLM: u32 = 2;
const ANY_QP: u32 = 0xff_ffff;

/// Places in `create_mkey_in` and `create_mkey_out` of libmlx5's mlx5_ifc.h, in big-endian words.
const CONTEXT: usize = 4;
const ENTRY_COUNT: usize = 24;
const ENTRIES: usize = 68;
const KEY_INDEX: usize = 2;

pub(super) struct IndirectKey {
    object: NonNull<c_void>,
    key: u32,
    devx: Devx,
    domain: Arc<Domain>,
}

// SAFETY: libmlx5 lets any thread destroy the object, and nothing else is done with it.
unsafe impl Send for IndirectKey {}
// SAFETY: As above.
unsafe impl Sync for IndirectKey {}

impl IndirectKey {
    /// # Safety
    ///
    /// As for [`Device::indirect_key`](crate::sys::verbs::provider::Device::indirect_key).
    pub unsafe fn new(
        domain: Arc<Domain>,
        address: u64,
        entries: &[Segment],
        access: Access,
    ) -> io::Result<Self> {
        /// The low byte of a key, which tells it from the last that had its index.
        static VARIANT: AtomicU8 = AtomicU8::new(0);
        // Relaxed: a counter alone.
        let variant = VARIANT.fetch_add(1, Ordering::Relaxed).into();
        let mlx5 = Mlx5::of(&domain.context)?;
        let devx = mlx5.devx();
        // SAFETY: The domain is alive, and of that context.
        let number = unsafe { mlx5.domain_number(domain.raw()) }?;
        let command = create_mkey([number, variant], address, entries, access);
        let mut reply = [0u32; 4];
        // SAFETY: The context is open, the lengths are those of the buffers, and the caller vouches
        // for what the key reaches.
        let object = created(unsafe {
            (devx.create)(
                domain.context.raw(),
                command.as_ptr().cast(),
                size_of_val(&command[..]),
                reply.as_mut_ptr().cast(),
                size_of_val(&reply),
            )
        })?;
        Ok(Self { object, key: u32::from_be(reply[KEY_INDEX]) << 8 | variant, devx, domain })
    }
}

fn create_mkey(
    [domain, variant]: [u32; 2],
    address: u64,
    entries: &[Segment],
    access: Access,
) -> Vec<u32> {
    let halves = |wide: u64| [(wide >> 32) as u32, wide as u32];
    let may = |right| u32::from(access.contains(right));
    let len = entries.iter().map(|entry| u64::from(entry.len)).sum();
    // The device takes entries by fours.
    let count = entries.len().next_multiple_of(4);
    let mut words = vec![0; ENTRIES + 4 * count];
    words[0] = CREATE_MKEY << 16;
    words[ENTRY_COUNT] = count as u32;

    let context = &mut words[CONTEXT..];
    let (remote_write, remote_read) = (may(Access::REMOTE_WRITE), may(Access::REMOTE_READ));
    let rights = remote_write << 3 | remote_read << 2 | may(Access::LOCAL_WRITE) << 1 | 1;
    context[0] = rights << 10 | ACCESS_MODE_KLM << 8;
    context[1] = ANY_QP << 8 | variant;
    context[3] = domain;
    context[4..6].copy_from_slice(&halves(address));
    context[6..8].copy_from_slice(&halves(len));
    context[13] = count as u32;

    for (words, entry) in words[ENTRIES..].chunks_mut(4).zip(entries) {
        let [high, low] = halves(entry.address);
        words.copy_from_slice(&[entry.len, entry.key, high, low]);
    }
    words.into_iter().map(u32::to_be).collect()
}

impl MemoryKey for IndirectKey {
    fn local(&self) -> u32 {
        self.key
    }

    fn remote(&self) -> u32 {
        self.key
    }
}

impl Drop for IndirectKey {
    fn drop(&mut self) {
        // SAFETY: The object is ours.
        let destroy = || unsafe { (self.devx.destroy)(self.object.as_ptr()) };
        self.domain.context.destroy("an indirect key", destroy);
    }
}
