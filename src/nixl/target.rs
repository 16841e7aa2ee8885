//! Our registrations, and the grants of them that one peer has asked for.

use std::collections::HashMap;
use std::time::Duration;

use super::failure::abort_if_leaked;
use super::stream::{Note, Stream};
use super::transfer::Key;
use crate::{Grant, Peer, Region, Rights};

pub type Registry = HashMap<Key, Region>;

#[derive(Default)]
pub struct Target {
    grants: HashMap<Key, Grant>,
    /// What the peer has asked for, each with the earlier grant that has to be quiet first.
    asked: Vec<(Key, Option<Grant>)>,
}

impl Target {
    pub fn ask(&mut self, key: Key) {
        self.asked.push((key, self.grants.remove(&key)));
    }

    /// Gives the answers that are due.
    pub fn answer(&mut self, peer: &Peer, registry: &Registry, stream: &mut Stream) {
        self.asked.retain(|&(key, ref earlier)| {
            let revoked = earlier.as_ref().map_or(Ok(()), |grant| grant.revoke(Duration::ZERO));
            abort_if_leaked(revoked);
            if revoked.is_err() {
                return true;
            }
            let grant = match registry.get(&key) {
                Some(region) => {
                    peer.grant(region, rights(region)).map_err(|error| error.to_string())
                }
                None => Err("it has deregistered the memory".into()),
            };
            let descriptor = grant.as_ref().map(|grant| grant.descriptor().to_bytes());
            stream.push(&Note::Answer(key, descriptor.as_deref().map_err(|cause| &***cause)));
            self.grants.extend(grant.map(|grant| (key, grant)));
            false
        });
    }

    /// For a registration that has been closed.
    pub fn forget(&mut self, key: Key) {
        self.grants.remove(&key);
    }
}

fn rights(region: &Region) -> Rights {
    if region.is_read_only() { Rights::READ } else { Rights::READ | Rights::WRITE }
}
