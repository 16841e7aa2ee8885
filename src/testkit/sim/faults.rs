//! What goes wrong around the engines.

use super::World;
use super::plane::{Event, nic_name};
use super::scenario::{MS, pick};
use super::side::Life;
use crate::error::Fault;

impl World {
    /// Whether a NIC passes packets.
    pub(super) fn is_sound(&self, side: usize, nic: usize) -> bool {
        self.healing_at_ns[side][nic].is_none()
    }

    fn outage_ns(&mut self) -> u64 {
        let longest_ns = pick(&mut self.random, &[MS / 20, MS / 2, 5 * MS, 5 * MS, 45 * MS]);
        self.random.u64(longest_ns / 4..longest_ns)
    }

    pub(super) fn disrupt(&mut self, side: usize) {
        let (outage_ns, nics) = (self.outage_ns(), self.scenario.nics);
        let (nic, until_ns) = (self.random.usize(..nics.max(1)), self.now_ns + outage_ns);
        let name = nic_name(side, nic);
        let what = match self.random.u8(..if nics == 0 { 4 } else { 11 }) {
            0 | 1 => {
                self.sides[side].frozen_until_ns = until_ns;
                "freeze"
            }
            2 | 3 => {
                let seats = &mut self.sides[side].seats;
                let seat = nic % seats.len();
                seats[seat].stalled_until_ns = until_ns;
                "stall"
            }
            4 | 5 => {
                self.fabric.cut(name);
                self.healing_at_ns[side][nic] = Some(until_ns);
                "port down"
            }
            6 => {
                self.fabric.lose_packets(name);
                self.healing_at_ns[side][nic] = Some(until_ns);
                "packet loss"
            }
            7 | 8 => {
                self.fabric.break_pair(name);
                "broken queue pair"
            }
            9 => {
                self.fabric.break_completions(name);
                "broken completion queue"
            }
            _ => {
                self.fabric.refuse_post_after(name, self.random.u32(..20));
                "refused post"
            }
        };
        self.trace(format_args!("{what} at {name}, for {outage_ns} ns"));
        self.count(what);
        if nics > 0 {
            self.post(side, Event::Nic(nic));
        }
    }

    /// Brings back the ports whose time has come.
    pub(super) fn heal(&mut self, now_ns: u64) {
        for (side, nics) in self.healing_at_ns.iter_mut().enumerate() {
            for (nic, at_ns) in nics.iter_mut().enumerate() {
                if at_ns.take_if(|at_ns| *at_ns <= now_ns).is_some() {
                    self.fabric.heal(nic_name(side, nic));
                }
            }
        }
    }

    /// Lets the faults that have begun run their course, and no other begin.
    pub(super) fn calm_down(&mut self) {
        for (side, nic) in (0..2).flat_map(|side| (0..self.scenario.nics).map(move |n| (side, n))) {
            self.fabric.refuse_post_after(nic_name(side, nic), u32::MAX);
        }
        // They end with time, however many turns SRD spends on resending to a frozen peer.
        let have_ended = |world: &Self| {
            let is_free = |side: &super::Side| {
                let stalls = side.seats.iter().map(|seat| seat.stalled_until_ns);
                stalls.fold(side.frozen_until_ns, u64::max) <= world.now_ns
            };
            world.sides.iter().all(is_free) && world.healing_at_ns == [[None; 3]; 2]
        };
        while !have_ended(self) {
            self.turn(u64::MAX);
        }
    }

    /// Links come up and then fail under every long packet. Operations must end all the same.
    pub(super) fn drop_long_packets(&mut self) {
        self.cancel_waits();
        self.until("the links to return", |world| world.is_connected());
        let nics = self.scenario.nics;
        let names = (0..2).flat_map(|side| (0..nics).map(move |nic| nic_name(side, nic)));
        names.clone().for_each(|name| self.fabric.lose_packets_over(name, 256));
        self.count("long packets lost");
        (0..2).for_each(|side| self.request(side));
        self.until("the deadlines", |world| world.is_idle());
        names.for_each(|name| self.fabric.heal(name));
    }

    pub(super) fn end_early(&mut self, side: usize) {
        if self.random.bool() {
            self.count("peer lost");
            return self.lose_peer(side, Fault::PeerSilent);
        }
        self.trace(format_args!("side {side} shuts down"));
        self.count("shutdown");
        (self.sides[side].life, self.is_ending) = (Life::Halting, true);
    }
}
