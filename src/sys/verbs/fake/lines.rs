//! When messages cross a network, in virtual time. It knows nothing of verbs, and moves no bytes.
//!
//! A port sends one packet at a time, from each of its flows in turn, as a NIC does with its queue
//! pairs. Nothing is lost, and nothing waits in a switch.

use std::collections::{BTreeMap, VecDeque};

const PACKET_BYTES: u32 = 4096;

/// Ethernet's preamble, gap, header and checksum, and IPv4, UDP, BTH, RETH and ICRC.
const PACKET_OVERHEAD_BYTES: u32 = 38 + 20 + 8 + 12 + 16 + 4;

/// How fast a NIC is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    pub line_gbps: f64,
    /// The most requests and read responses that it starts in a second.
    pub messages_per_second: f64,
    /// From a doorbell to the completion of an empty write.
    pub round_trip_ns: u64,
}

impl Default for Timing {
    /// 400 Gb/s, with a round trip across a few switches.
    fn default() -> Self {
        Self { line_gbps: 400.0, messages_per_second: 20e6, round_trip_ns: 10_000 }
    }
}

struct Message<T> {
    to: usize,
    left_bytes: u32,
    has_begun: bool,
    token: T,
}

struct Port<T> {
    timing: Timing,
    /// Those that have a message, with the one whose turn it is first.
    flows: VecDeque<(usize, VecDeque<Message<T>>)>,
    is_sending: bool,
}

enum Event<T> {
    Ready { port: usize, flow: usize, message: Message<T> },
    Sent { port: usize },
    Arrived(T),
}

/// Ports are numbered from 0. A token stands for its message, and comes back when that arrives.
pub(crate) struct Lines<T> {
    ports: Vec<Port<T>>,
    /// By their time in picoseconds, and then in the order in which they were added.
    events: BTreeMap<(u64, u64), Event<T>>,
    added: u64,
}

impl<T> Lines<T> {
    pub fn new() -> Self {
        Self { ports: Vec::new(), events: BTreeMap::new(), added: 0 }
    }

    pub fn add_port(&mut self, timing: Timing) {
        self.ports.push(Port { timing, flows: VecDeque::new(), is_sending: false });
    }

    /// Sends a message, no sooner than `at_ns`. Those of one flow arrive in order.
    pub fn send(&mut self, at_ns: u64, [port, to]: [usize; 2], flow: usize, bytes: u32, token: T) {
        let message = Message { to, left_bytes: bytes, has_begun: false, token };
        self.add(1000 * at_ns, Event::Ready { port, flow, message });
    }

    /// Sends an acknowledgement, which takes no time on the line.
    pub fn acknowledge(&mut self, at_ns: u64, port: usize, token: T) {
        self.add(1000 * at_ns + self.one_way_ps(port), Event::Arrived(token));
    }

    /// The next message that has arrived by `until_ns`, and when it did.
    pub fn next(&mut self, until_ns: u64) -> Option<(u64, T)> {
        loop {
            let due = self.events.first_entry().filter(|it| it.key().0 <= 1000 * until_ns)?;
            let ((at_ps, _), event) = due.remove_entry();
            match event {
                Event::Ready { port, flow, message } => {
                    let flows = &mut self.ports[port].flows;
                    match flows.iter_mut().find(|(known, _)| *known == flow) {
                        Some((_, messages)) => messages.push_back(message),
                        None => flows.push_back((flow, [message].into())),
                    }
                    if !self.ports[port].is_sending {
                        self.send_packet(at_ps, port);
                    }
                }
                Event::Sent { port } => self.send_packet(at_ps, port),
                Event::Arrived(token) => return Some((at_ps.div_ceil(1000), token)),
            }
        }
    }

    fn add(&mut self, at_ps: u64, event: Event<T>) {
        self.added += 1;
        self.events.insert((at_ps, self.added), event);
    }

    fn one_way_ps(&self, port: usize) -> u64 {
        500 * self.ports[port].timing.round_trip_ns
    }

    fn send_packet(&mut self, at_ps: u64, port: usize) {
        let Port { timing, flows, is_sending } = &mut self.ports[port];
        *is_sending = !flows.is_empty();
        let (timing, Some((flow, mut messages))) = (*timing, flows.pop_front()) else { return };
        let message = &mut messages[0];
        let bytes = message.left_bytes.min(PACKET_BYTES);
        message.left_bytes -= bytes;
        let gbps = timing.line_gbps.min(self.ports[message.to].timing.line_gbps);
        let mut took_ps = f64::from(8000 * (bytes + PACKET_OVERHEAD_BYTES)) / gbps;
        if !std::mem::replace(&mut message.has_begun, true) {
            // Its other packets fill the time until the next may start.
            let rest_ps = 8000.0 * f64::from(message.left_bytes) / gbps;
            took_ps = took_ps.max(1e12 / timing.messages_per_second - rest_ps);
        }
        let sent_ps = at_ps + took_ps as u64;
        if message.left_bytes == 0
            && let Some(Message { token, .. }) = messages.pop_front()
        {
            self.add(sent_ps + self.one_way_ps(port), Event::Arrived(token));
        }
        if !messages.is_empty() {
            self.ports[port].flows.push_back((flow, messages));
        }
        self.add(sent_ps, Event::Sent { port });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When each of these messages arrives, which are all sent at once: its flow and its length.
    fn arrivals_ns(messages: &[(usize, u32)]) -> Vec<u64> {
        let (mut lines, mut times) = (Lines::new(), vec![0; messages.len()]);
        (0..2).for_each(|_| lines.add_port(Timing::default()));
        for (number, &(flow, bytes)) in messages.iter().enumerate() {
            lines.send(0, [0, 1], flow, bytes, number);
        }
        while let Some((at_ns, number)) = lines.next(1 << 40) {
            times[number] = at_ns;
        }
        times
    }

    #[test]
    fn long_messages_meet_the_line_and_short_ones_the_message_rate() {
        assert_eq!(arrivals_ns(&[(0, 4096); 1000])[999], 5000 + 1000 * 4194 / 50);
        assert_eq!(arrivals_ns(&[(0, 64); 1000])[999], 5000 + 1000 * 50);
    }

    #[test]
    fn a_short_message_overtakes_only_another_flow() {
        let times = arrivals_ns(&[(0, 1 << 20), (0, 8), (1, 8)]);
        assert!(times[2] < 5300 && 26_000 < times[0] && times[0] < times[1], "{times:?}");
    }
}
