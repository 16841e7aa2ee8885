//! A peer's grant, and the keys by which its NICs address it.

use std::ops::Deref;
use std::sync::Arc;

use crate::memory::Place;
use crate::memory::keys::{Keyed, Keys, OnNic, RemoteKeys};
use crate::memory::segments::View;
use crate::shared::PeerState;
use crate::wire::descriptor::Descriptor;

/// A peer's grant, as its operations hold it.
#[derive(Clone, Debug)]
pub(crate) struct Import {
    descriptor: Descriptor,
    /// On verbs: where the table of its region is, or will be once it is asked for.
    table: Option<Arc<RemoteKeys>>,
}

impl Deref for Import {
    type Target = Descriptor;

    #[inline]
    fn deref(&self) -> &Descriptor {
        &self.descriptor
    }
}

/// How the peer's NICs address a grant.
pub(crate) enum Rkeys<'a> {
    /// By the descriptor's own keys, if it has any.
    Listed(&'a [Keyed]),
    /// By the segments and keys of its region, in which it has this offset.
    Table(View<'a>, &'a Keys, u64),
}

impl Import {
    pub fn new(peer: &PeerState, descriptor: Descriptor) -> Self {
        let table = peer.caps.has_rdma().then(|| peer.keys.of(descriptor.region));
        Self { descriptor, table }
    }

    /// Its keys, unless the peer must be asked for them.
    #[inline]
    pub(crate) fn rkeys(&self, peer: &PeerState) -> Option<Rkeys<'_>> {
        let renewals = peer.keys.renewals();
        if renewals == 0 && !self.exportable {
            return Some(Rkeys::Listed(&self.keys));
        }
        self.latest_table(renewals)
    }

    /// As [`rkeys`](Self::rkeys), for a stripe that a rail has been given. A renewal since then is
    /// of some other NIC, or has ended that rail.
    #[inline]
    pub(crate) fn given_rkeys(&self, peer: &PeerState) -> Rkeys<'_> {
        self.rkeys(peer).or_else(|| self.latest_table(0)).unwrap_or(Rkeys::Listed(&self.keys))
    }

    fn latest_table(&self, renewals: u64) -> Option<Rkeys<'_>> {
        let (segments, keys) = self.table.as_ref()?.get(renewals)?;
        // The port checked the pieces against the descriptor, so this checks the descriptor.
        Some(match self.offset + self.len <= segments.bytes() {
            true => Rkeys::Table(View::of(segments, Place::Host), keys, self.offset),
            false => Rkeys::Listed(&[]),
        })
    }
}

impl<'a> Rkeys<'a> {
    /// A bit for each of the peer's NICs that has them.
    #[inline]
    pub fn nics(&self) -> u64 {
        match self {
            Self::Listed(keys) => !u64::MAX.unbounded_shl(keys.len() as u32),
            Self::Table(_, keys, _) => keys.nics(),
        }
    }

    /// The grant as this NIC addresses it, if it has ever had keys.
    #[inline]
    pub fn on_nic(&self, nic: usize) -> Option<OnNic<'a>> {
        match *self {
            Self::Listed(keys) => keys.get(nic).map(|&keyed| OnNic::at(keyed, Place::Host)),
            Self::Table(all, keys, offset) => Some(keys.on_nic(nic, all).skip(offset)),
        }
    }
}
