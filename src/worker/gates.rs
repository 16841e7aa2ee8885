//! Operations that have not started: behind their gates, or behind others that are.
//!
//! A pass does not go through them. A wait for a signal is looked at when that signal rises. What
//! only a GPU or another thread opens has to be polled, and there a pass asks a few *sources* in
//! turn: a trigger is one source, however many wait for it.
//!
//! One port's sends to one peer form a *line*, in which only the first is looked at. So do its
//! receives, once one of them keeps its place.

use crate::error::Fault;
use crate::memory::id::Id;
use crate::op::tree::{Key, Role, Tree};
use crate::op::{Gate, Intake, OpId, Ops, Queue, State, Wait, Work};
use crate::shared::Shared;

/// How many shut counters a pass looks at, and how many after a sleep if it has nothing else to do.
const COUNTER_LOOKS: [usize; 2] = [2, 256];

/// Asking CUDA about an event takes a microsecond. So only one pass of this many asks: about the
/// oldest event, and about a few others.
const EVENT_PASSES: u32 = 16;
const EVENT_LOOKS: [usize; 2] = [4, 32];

/// In the keys of counters that only one operation waits for.
const OWN_SOURCE: u64 = 1 << 63;

/// The keys of those that are due.
const SEEN_OPEN: Key = (0, 0);
const UNSEEN: Key = (1, 0);

/// A line of this port's sends (0) or receives (1).
fn line_key(port: u16, kind: usize, peer: Id) -> Key {
    (u64::from(port) << 1 | kind as u64, peer.0)
}

pub(super) struct Gates {
    pub all: Queue,
    lines: Tree,
    /// By [`Wait`].
    trees: [Tree; 4],
    /// By [`Wait`]: the source whose turn it is.
    turns: [u64; 4],
    /// While all counters have one source: the operation that it opens first.
    lone: Option<OpId>,
    until_events: u32,
    has_slept: bool,
}

impl Gates {
    pub fn new() -> Self {
        Self {
            all: Queue::new(State::Gated),
            lines: Tree::new(Role::Line),
            trees: [Tree::new(Role::Gate); 4],
            turns: [0; 4],
            lone: None,
            until_events: 0,
            has_slept: false,
        }
    }

    #[inline(always)]
    pub fn have(&self, wait: Wait) -> bool {
        !self.trees[wait as usize].is_empty()
    }

    /// Whether a gate may open with nobody waking the worker.
    #[inline(always)]
    pub fn must_be_polled(&self) -> bool {
        self.have(Wait::Counter) || self.have(Wait::Event)
    }

    #[inline(always)]
    pub fn want_a_look(&self, shared: &Shared) -> bool {
        !self.all.is_empty()
            && (self.have(Wait::Due)
                || self.must_be_polled()
                || (self.have(Wait::Signal) && shared.risen.has_any()))
    }

    /// The next pass asks about events, and looks further if it has nothing else to do.
    pub fn note_sleep(&mut self) {
        (self.until_events, self.has_slept) = (0, true);
    }

    /// The line that an operation which has just been admitted belongs in.
    pub fn line_for(&self, ops: &Ops, id: OpId) -> Option<Key> {
        let (port, request) = (ops[id].port, &ops[id].request);
        let is_gated = !matches!(request.gate, Gate::Open);
        let (line, starts_one) = match request.work {
            Work::Send(_) => (line_key(port, 0, request.peer), is_gated),
            Work::Receive(Intake { keeps_place, .. }) => {
                // A receive from any peer could take the message of every other.
                let any = line_key(port, 1, Id::NONE);
                let waits_for_all = request.peer == Id::NONE && self.has_named_peers(ops, any);
                if waits_for_all || self.first_in(ops, any).is_some() {
                    return Some(any);
                }
                (line_key(port, 1, request.peer), is_gated && keeps_place)
            }
            _ => return None,
        };
        (starts_one || self.first_in(ops, line).is_some()).then_some(line)
    }

    fn first_in(&self, ops: &Ops, line: Key) -> Option<OpId> {
        self.lines.first_from(ops, line).filter(|&(key, _)| key == line).map(|(_, id)| id)
    }

    /// Whether this line's port has a line of the same kind for some peer.
    fn has_named_peers(&self, ops: &Ops, (port_and_kind, _): Key) -> bool {
        self.lines
            .first_from(ops, (port_and_kind, 1))
            .is_some_and(|(key, _)| key.0 == port_and_kind)
    }

    pub fn add(&mut self, ops: &mut Ops, id: OpId, line: Option<Key>) {
        self.all.push(ops, id);
        (ops[id].wait, ops[id].is_in_line) = (None, line.is_some());
        let Some(line) = line else { return self.file(ops, id, Wait::Due, UNSEEN) };
        self.lines.insert(ops, id, line);
        ops.port(ops[id].port).in_lines[line.0 as usize % 2] += 1;
        self.call_first(ops, line);
    }

    pub fn remove(&mut self, ops: &mut Ops, id: OpId) {
        self.all.remove(ops, id);
        self.unfile(ops, id);
        if ops[id].is_in_line {
            let line = self.lines.key(ops, id);
            self.lines.remove(ops, id);
            ops.port(ops[id].port).in_lines[line.0 as usize % 2] -= 1;
            self.call_first(ops, line);
            self.call_first(ops, (line.0, Id::NONE.0));
        }
    }

    /// Makes the first of a line due, unless it is being looked at. The line for any peer is
    /// younger than the port's others, and follows them.
    fn call_first(&mut self, ops: &mut Ops, line: Key) {
        if let Some(id) = self.first_in(ops, line)
            && ops[id].wait.is_none()
            && !(line.1 == Id::NONE.0 && self.has_named_peers(ops, line))
        {
            self.file(ops, id, Wait::Due, UNSEEN);
        }
    }

    fn file(&mut self, ops: &mut Ops, id: OpId, wait: Wait, key: Key) {
        self.unfile(ops, id);
        self.trees[wait as usize].insert(ops, id, key);
        self.lone.take_if(|_| wait == Wait::Counter);
        ops[id].wait = Some(wait);
    }

    fn unfile(&mut self, ops: &mut Ops, id: OpId) {
        if let Some(wait) = ops[id].wait.take() {
            self.trees[wait as usize].remove(ops, id);
            self.lone.take_if(|_| wait == Wait::Counter);
        }
    }

    /// Makes due some of those whose gates have opened.
    pub fn look(&mut self, ops: &mut Ops, shared: &Shared, is_idle: bool) {
        let reach = usize::from(std::mem::take(&mut self.has_slept) && is_idle);
        if self.have(Wait::Signal) && shared.risen.has_any() {
            shared.risen.take(|number| {
                while let Some((key, id)) = self.first_from(ops, Wait::Signal, number as u64)
                    && key.0 == number as u64
                    && self.call_if_open(ops, shared, id)
                {}
            });
        }
        if self.have(Wait::Counter) && self.lone.is_none_or(|id| self.call_if_open(ops, shared, id))
        {
            self.poll_counters(ops, shared, COUNTER_LOOKS[reach]);
        }
        if self.have(Wait::Event) {
            if self.until_events == 0 {
                self.until_events = EVENT_PASSES;
                self.poll_events(ops, shared, EVENT_LOOKS[reach]);
            }
            self.until_events -= 1;
        }
    }

    fn poll_events(&mut self, ops: &mut Ops, shared: &Shared, looks: usize) {
        while let Some(((age, _), oldest)) = self.first_from(ops, Wait::Event, 0) {
            if !self.call_if_open(ops, shared, oldest) {
                return self.take_turns(ops, shared, Wait::Event, age + 1, looks);
            }
        }
    }

    fn poll_counters(&mut self, ops: &mut Ops, shared: &Shared, looks: usize) {
        let wait = Wait::Counter;
        self.take_turns(ops, shared, wait, 0, looks);
        let first = self.first_from(ops, wait, 0);
        let is_alone = |&(key, _): &(Key, OpId)| self.first_from(ops, wait, key.0 + 1).is_none();
        self.lone = first.filter(is_alone).map(|(_, id)| id);
    }

    /// Asks the next sources from `least` up, until so many have been shut or the round is over.
    fn take_turns(
        &mut self,
        ops: &mut Ops,
        shared: &Shared,
        wait: Wait,
        least: u64,
        mut looks: usize,
    ) {
        let mut turn = self.turns[wait as usize].max(least);
        let mut next =
            self.first_from(ops, wait, turn).or_else(|| self.first_from(ops, wait, least));
        while let Some(((source, _), id)) = next {
            let is_shut = !self.call_if_open(ops, shared, id);
            (turn, looks) = (source + u64::from(is_shut), looks - usize::from(is_shut));
            next = (looks > 0).then(|| self.first_from(ops, wait, turn)).flatten();
        }
        self.turns[wait as usize] = turn;
    }

    fn first_from(&self, ops: &Ops, wait: Wait, source: u64) -> Option<(Key, OpId)> {
        self.trees[wait as usize].first_from(ops, (source, 0))
    }

    /// Says whether it has become due. A gate that has failed is asked again, for its fault.
    fn call_if_open(&mut self, ops: &mut Ops, shared: &Shared, id: OpId) -> bool {
        let key = match is_open(ops, shared, id) {
            Ok(false) => return false,
            Ok(true) => SEEN_OPEN,
            Err(_) => UNSEEN,
        };
        self.file(ops, id, Wait::Due, key);
        true
    }

    /// Takes out the next operation that may start, or whose gate has failed.
    pub fn next_open(
        &mut self,
        ops: &mut Ops,
        shared: &Shared,
    ) -> Option<(OpId, Result<(), Fault>)> {
        loop {
            let (key, id) = self.trees[Wait::Due as usize].first(ops)?;
            let is_open = if key == SEEN_OPEN { Ok(true) } else { is_open(ops, shared, id) };
            if is_open != Ok(false) {
                self.remove(ops, id);
                return Some((id, is_open.map(drop)));
            }
            let number = |wait| self.trees[wait as usize].next_number();
            let (wait, key) = match &ops[id].request.gate {
                Gate::Signal(signal, value) => (Wait::Signal, ((*signal).into(), *value)),
                Gate::Trigger(trigger, value) => (Wait::Counter, (trigger.number(), *value)),
                Gate::Built(builds, number) => (Wait::Counter, (builds.trigger.number(), *number)),
                Gate::Event(_) => (Wait::Event, (number(Wait::Event), 0)),
                _ => (Wait::Counter, (OWN_SOURCE | number(Wait::Counter), 0)),
            };
            self.file(ops, id, wait, key);
        }
    }
}

fn is_open(ops: &mut Ops, shared: &Shared, id: OpId) -> Result<bool, Fault> {
    let (port, serial) = (ops[id].port, ops[id].request.serial);
    match &ops[id].request.gate {
        Gate::Open => Ok(true),
        Gate::Event(event) => event.is_done(),
        Gate::Trigger(trigger, value) => Ok(trigger.value() >= *value),
        Gate::Built(builds, number) => Ok(builds.trigger.value() > *number),
        Gate::Signal(number, value) => Ok(shared.signals.get(*number as usize) >= *value),
        Gate::Quiet(ledger, grant) => ledger.is_quiet(*grant),
        Gate::Offered => Ok(!ops.port(port).shared.is_withheld(serial)),
    }
}
