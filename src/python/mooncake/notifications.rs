//! What peers have sent behind their transfers, until the program takes it. Any thread may use it.

use std::collections::HashMap;
use std::sync::Mutex;

use crate::PeerId;
use crate::python::mutex::lock;

/// The longest message that Mooncake's own RPC takes.
pub const MAX_BYTES: usize = 1 << 20;

/// For all that have not been taken, each part counting some more than its length.
const MAX_KEPT_BYTES: usize = 64 << 20;
const OVERHEAD_BYTES: usize = 64;

#[derive(Default)]
pub struct Notifications(Mutex<State>);

#[derive(Default)]
struct State {
    whole: Vec<Vec<u8>>,
    /// By sender, and its number for the notification.
    partial: HashMap<(PeerId, u64), Vec<u8>>,
    bytes: usize,
}

impl Notifications {
    pub fn add(&self, key: (PeerId, u64), part: &[u8], is_last: bool) -> Result<(), String> {
        let mut state = lock(&self.0);
        let mut bytes = state.partial.remove(&key).unwrap_or_default();
        if state.bytes > MAX_KEPT_BYTES {
            return Err("64 MiB of notifications wait for a call of get_notifies".into());
        }
        state.bytes += part.len() + OVERHEAD_BYTES;
        bytes.extend(part);
        if is_last {
            state.whole.push(bytes)
        } else {
            drop(state.partial.insert(key, bytes))
        }
        Ok(())
    }

    /// Oldest first.
    pub fn take(&self) -> Vec<Vec<u8>> {
        let mut state = lock(&self.0);
        state.bytes = state.partial.values().map(|bytes| bytes.len() + OVERHEAD_BYTES).sum();
        std::mem::take(&mut state.whole)
    }

    /// Drops what peers that are lost had begun to send.
    pub fn keep_senders(&self, is_connected: impl Fn(PeerId) -> bool) {
        lock(&self.0).partial.retain(|&(peer, _), _| is_connected(peer));
    }
}
