//! What the fake NICs of a timed fabric do. The fabric's mutex owns it.
//!
//! A request is *launched* on to the [lines](super::lines), delivered when it arrives, and finished
//! when its answer does. Its bytes move and are checked as on any fabric.

use super::lines::Lines;
use super::state::{Arrival, State};
use crate::sys::verbs::work::Opcode;

impl State {
    fn lines(&mut self) -> &mut Lines<Arrival> {
        self.lines.as_mut().expect("the fabric is timed")
    }

    /// Launches a pair's requests in order, until one has to wait for a read.
    pub fn launch(&mut self, index: usize, at_ns: u64) {
        let Some(peer) = self.reach(index) else { return };
        loop {
            let ends = [index, peer].map(|pair| self.pairs[pair].nic);
            let pair = &mut self.pairs[index];
            let (Some(work), Some(path)) = (pair.sends.get(pair.launched), pair.path) else {
                return;
            };
            let is_read = work.opcode == Opcode::Read;
            if is_read && pair.reads_launched == path.reads_out {
                return;
            }
            let (at_ns, bytes) =
                (at_ns.max(work.due_ns), if is_read { 0 } else { work.segment.len });
            pair.launched += 1;
            pair.reads_launched += u8::from(is_read);
            self.lines().send(at_ns, ends, 2 * index, bytes, Arrival::Request(index));
        }
    }

    /// Takes all that has arrived by now.
    pub fn take_arrivals(&mut self) {
        let now_ns = self.now_ns;
        while let Some((at_ns, arrival)) = self.lines().next(now_ns) {
            match arrival {
                Arrival::Request(index) => self.serve(index, at_ns),
                Arrival::Answer(index) => self.take_answer(index, at_ns),
            };
        }
    }

    fn serve(&mut self, index: usize, at_ns: u64) -> Option<()> {
        let (peer, pair) = (self.reach(index)?, &self.pairs[index]);
        let work = pair.sends.get(pair.delivered)?;
        let (opcode, bytes) = (work.opcode, work.segment.len);
        self.deliver(index).then_some(())?;
        let (ends, answer) = ([peer, index].map(|it| self.pairs[it].nic), Arrival::Answer(index));
        match opcode {
            Opcode::Read => self.lines().send(at_ns, ends, 2 * peer + 1, bytes, answer),
            _ => self.lines().acknowledge(at_ns, ends[0], answer),
        }
        Some(())
    }

    fn take_answer(&mut self, index: usize, at_ns: u64) -> Option<()> {
        let pair = &mut self.pairs[index];
        pair.reads_launched -= u8::from(pair.sends.front()?.opcode == Opcode::Read);
        pair.launched -= 1;
        self.finish(index);
        self.launch(index, at_ns);
        Some(())
    }
}
