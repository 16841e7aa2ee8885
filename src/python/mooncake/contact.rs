//! One peer, as the server's thread answers it.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::client::Client;
use super::notifications::Notifications;
use super::registry::{Own, Registry};
use super::rpc::{Entry, MAX_ADDRESSES, MAX_PAYLOAD_BYTES, Range, Request, Response, Rpc, encode};
use crate::{Grant, Rights};

/// A peer with more unanswered requests is not reading the responses.
const MAX_BACKLOG: usize = 4096;

/// A registration's address, and when it was made.
pub type Key = (u64, Instant);

/// What peers ask about.
pub struct Service {
    /// As it is published at a metadata server.
    pub name: String,
    pub registry: Arc<Registry>,
    pub notifications: Notifications,
}

pub struct Contact {
    pub client: Arc<Client>,
    pub is_sending: bool,
    grants: HashMap<Key, Grant>,
    requests: VecDeque<(u64, Request)>,
    /// The addresses whose removal it has yet to be told.
    removed: BTreeSet<u64>,
    is_dismissed: bool,
}

impl Contact {
    pub fn new(client: Arc<Client>) -> Self {
        let (is_sending, grants, requests, removed, is_dismissed) = Default::default();
        Self { client, is_sending, grants, requests, removed, is_dismissed }
    }

    pub fn take(&mut self, bytes: &[u8]) -> Result<(), String> {
        match postcard::from_bytes(bytes).map_err(|_| "it sent what no drop-in sends")? {
            Rpc::Request(..) if self.requests.len() == MAX_BACKLOG => {
                return Err("it does not read the answers to its requests".into());
            }
            Rpc::Request(id, request) => self.requests.push_back((id, request)),
            Rpc::Response(id, response) => self.client.receive(id, response),
            Rpc::Removed(addresses) => self.client.forget(&addresses),
        }
        Ok(())
    }

    /// Remembers to tell it of those of these registrations that it had found.
    pub fn withdraw(&mut self, closed: &[Key]) {
        let granted = closed.iter().filter(|key| self.grants.remove(key).is_some());
        self.removed.extend(granted.map(|(address, _)| address));
    }

    /// Removals go first, so that none takes away what a later response has found.
    pub fn next_message(&mut self, service: &Service) -> Option<Rpc> {
        if self.is_sending || self.is_dismissed {
            return None;
        }
        if !self.removed.is_empty() {
            let addresses = std::iter::from_fn(|| self.removed.pop_first());
            return Some(Rpc::Removed(addresses.take(MAX_ADDRESSES).collect()));
        }
        let (id, request) = self.requests.pop_front()?;
        let answer = match request {
            Request::Probe => Ok(0),
            Request::IsNamed(name) => Ok((name == service.name).into()),
            Request::FirstBuffer => Ok(service.registry.oldest().unwrap_or(0)),
            Request::Notify { notification, bytes, is_last } => {
                let key = (self.client.peer.id(), notification);
                service.notifications.add(key, &bytes, is_last).map(|()| 0)
            }
            Request::Lookup(ranges) => match self.look_up(&ranges, &service.registry) {
                Ok((entries, rest)) => {
                    let is_last = rest.is_empty();
                    self.requests.extend((!is_last).then_some((id, Request::Lookup(rest))));
                    return Some(Rpc::Response(id, Response::Found { entries, is_last }));
                }
                Err(error) => Err(error.to_string()),
            },
        };
        if let (Err(cause), None) = (&answer, self.client.peer.fault()) {
            tracing::warn!(cause, "refused a request of {}", self.client.peer.name());
        }
        Some(Rpc::Response(id, Response::Done(answer)))
    }

    /// Grants as many of the registrations as one message can tell of, and says what is left.
    fn look_up(
        &mut self,
        ranges: &[Range],
        registry: &Registry,
    ) -> crate::Result<(Vec<Entry>, Vec<Range>)> {
        let (table, mut entries, mut bytes, mut done) = (registry.read(), Vec::new(), 0, 0);
        for (index, &(start, end)) in ranges.iter().enumerate() {
            let start = start.max(done);
            let rows = table.overlapping(start, end.saturating_sub(start));
            for row @ &Own { address, ref item, .. } in rows.filter(|row| !row.item.is_closing()) {
                let key = (address, item.made);
                let grant = match self.grants.remove(&key) {
                    Some(grant) => grant,
                    None if item.region.is_read_only() => {
                        self.client.peer.grant(&item.region, Rights::READ)?
                    }
                    None => self.client.peer.grant(&item.region, Rights::READ | Rights::WRITE)?,
                };
                let (age, descriptor) = (item.made.elapsed(), grant.descriptor().clone());
                let entry = Entry { address, age, descriptor };
                self.grants.insert(key, grant);
                bytes += encode(&entry).len();
                if bytes > MAX_PAYLOAD_BYTES && !entries.is_empty() {
                    let rest = ranges[index..].iter().map(|&(start, end)| (start.max(done), end));
                    return Ok((entries, rest.collect()));
                }
                entries.push(entry);
                done = row.end();
            }
        }
        Ok((entries, Vec::new()))
    }

    /// Ends the connection, from another thread: a close waits for sent messages to leave.
    pub fn dismiss(&mut self, cause: &str) {
        let peer = self.client.peer.clone();
        if !std::mem::replace(&mut self.is_dismissed, true) && peer.fault().is_none() {
            tracing::warn!(cause, "closing the connection to {}", peer.name());
            let thread = std::thread::Builder::new().name("spinlane-close".into());
            if thread.spawn(move || peer.close()).is_err() {
                self.client.peer.close();
            }
        }
    }
}
