//! The tables of segments and rkeys that two peers on verbs send each other. The control thread
//! owns it.
//!
//! A descriptor holds the keys of a region that has one on every NIC, plain or indirect. For any
//! other, and for all once a NIC has been reopened, the first transfer asks for the table.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::channel::Channel;
use super::message::{KeyMessage, Message};
use crate::error::Fault;
use crate::memory::id::Id;
use crate::memory::keys::RemoteKeys;
use crate::memory::region::Memory;
use crate::memory::segments::Segments;
use crate::shared::PeerState;
use crate::worker::Workers;

#[derive(Default)]
pub(super) struct KeyTables {
    /// Our regions whose present keys the peer has been sent.
    sent: HashSet<Id>,
    /// Those that it holds a table of, new or old.
    held: HashSet<Id>,
    /// By index: its regions. They are kept between one grant and the next.
    received: HashMap<usize, (Id, Arc<RemoteKeys>)>,
}

impl KeyTables {
    pub fn withdraw(&mut self, channel: &mut Channel, region: Id) {
        self.sent.remove(&region);
        if self.held.remove(&region) {
            channel.send(&Message::Keys(KeyMessage::Withdraw { region }));
        }
    }

    /// Tells the peer that every key that it has of ours may be old.
    pub fn renew(&mut self, channel: &mut Channel) {
        self.sent.clear();
        channel.send(&Message::Keys(KeyMessage::Renewed));
    }

    /// `nic_count` is the number of the peer's NICs.
    pub fn receive(
        &mut self,
        channel: &mut Channel,
        (workers, state, nic_count): (&Workers, &PeerState, usize),
        message: KeyMessage,
    ) -> Result<(), Fault> {
        match message {
            KeyMessage::Ask { region, grant } => match state.ledger.memory(grant) {
                Some(memory) if memory.id == region && memory.len > 0 => {
                    if self.sent.insert(region) {
                        self.held.insert(region);
                        send_table(channel, &memory);
                    }
                }
                _ => channel.send(&Message::Keys(KeyMessage::Deny { grant })),
            },
            KeyMessage::Deny { grant } => workers.refuse_import(state, grant),
            KeyMessage::Table { region, segments, nics, indirect } => {
                let (segments, keys) =
                    read_table(&channel.take_attachment(), segments).ok_or(Fault::Protocol)?;
                let table = state.keys.of(region);
                if region.index() >= state.terms.max_regions as usize
                    || !table.fill(
                        segments,
                        (nics, nic_count),
                        (&keys, &indirect),
                        state.keys.renewals(),
                    )
                {
                    return Err(Fault::Protocol);
                }
                self.received.insert(region.index(), (region, table));
                state.attend();
            }
            KeyMessage::Withdraw { region } => {
                if self.received.get(&region.index()).is_some_and(|&(known, _)| known == region) {
                    self.received.remove(&region.index());
                }
            }
            KeyMessage::Renewed => {
                state.keys.note_renewal();
                // A transfer that has asked may have been answered just before this.
                workers.refuse_import(state, Id::NONE);
            }
        }
        Ok(())
    }
}

/// An address and a length for each segment, and then each NIC's rkey for each.
fn send_table(channel: &mut Channel, memory: &Memory) {
    let ranges: Vec<_> = memory.mr_view(0).parts(memory.len).map(<[u64; 2]>::from).collect();
    let (nics, keys) = memory.rkeys.all();
    channel.attach(ranges.as_bytes());
    channel.attach(keys.as_bytes());
    let indirect = (0..nics.checked_ilog2().map_or(0, |last| last as usize + 1))
        .map(|nic| memory.rkeys.indirect(nic))
        .collect();
    let (region, segments) = (memory.id, ranges.len());
    channel.send(&Message::Keys(KeyMessage::Table { region, segments, nics, indirect }));
}

fn read_table(table: &[u8], segments: usize) -> Option<(Segments, Vec<u32>)> {
    let (ranges, keys) = <[[U64; 2]]>::ref_from_prefix_with_elems(table, segments).ok()?;
    let ranges: Vec<_> = ranges.iter().map(|[address, len]| (address.get(), len.get())).collect();
    let keys = <[U32]>::ref_from_bytes(keys).ok()?.iter().map(|key| key.get());
    Some((Segments::new(&ranges)?, keys.collect()))
}

#[cfg(all(test, not(spinlane_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_table_that_does_not_add_up_is_refused() {
        let table = RemoteKeys::default();
        let take = |ranges: &[[u64; 2]], segments, nics, keys: &[u32]| {
            let read = read_table(&[ranges.as_bytes(), keys.as_bytes()].concat(), segments);
            read.is_some_and(|(segments, keys)| table.fill(segments, (nics, 2), (&keys, &[]), 0))
        };
        let ranges = [[4096, 10], [0, 20]];
        assert!(!take(&ranges, usize::MAX, 0b10, &[7, 8]), "more segments than bytes");
        assert!(!take(&ranges, 0, 0b10, &[7, 8]), "no segment");
        assert!(!take(&[[4096, 10], [u64::MAX, 20]], 2, 0b10, &[7, 8]), "one wraps");
        assert!(!take(&ranges, 2, 0b11, &[7, 8]), "too few keys");
        assert!(!take(&ranges, 2, 0b100, &[7, 8]), "a NIC that the peer lacks");
        assert!(table.get(0).is_none());
        assert!(take(&ranges, 2, 0b10, &[7, 8]));
        assert!(!take(&ranges[..1], 1, 0b10, &[9]), "other segments than before");
        let (segments, keys) = table.get(0).unwrap();
        assert_eq!((segments.bytes(), keys.all()), (30, (0b10, vec![7, 8])));
    }
}
