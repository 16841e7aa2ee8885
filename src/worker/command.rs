//! What cold threads tell a worker. [`Workers`](super::Workers) says what each means.

use super::dispatch::Dispatcher;
use super::tasks::Task;
use crate::conn::{Nearest, RailEnd};
use crate::error::Fault;
use crate::gpu::stager::Staging;
use crate::memory::id::Id;
use crate::op::gpus::Gpu;
use crate::op::ports::PortEnd;
use crate::rail::Rail;
use crate::shared::{Garbage, Notice};
use crate::topology::Site;

/// A lost peer's link gets this many passes to deliver what had already arrived.
const LAST_PASSES: usize = 4096;

pub(super) enum Command {
    AddPort(Box<PortEnd>),
    /// With what its operations point to.
    RemovePort(u32, Garbage),
    AddTask(usize, Box<Task>),
    /// For a peer's connection: one more rail, and the rail itself if it is the primary.
    AddRail(Id, Box<RailEnd>, Option<Box<Rail>>),
    ShutRail {
        peer: Id,
        rail: u32,
        cause: Fault,
        is_drained: bool,
    },
    AddNearest(Id, Box<Nearest>),
    AnswerDemand(Id, [Site; 2]),
    RefuseImport(Id, Id),
    Flush(Id, Garbage),
    LosePeer(Id, Fault),
    ForgetPeer(Id),
    AddCopier(u32, Box<Gpu>),
    AddStaging(u32, Option<Box<Staging>>),
    Barrier(Garbage),
    #[cfg(feature = "testkit")]
    Panic,
}

impl Command {
    pub fn obey(self, all: &mut Dispatcher) {
        let Dispatcher { cx, tasks, .. } = all;
        match self {
            Self::AddPort(end) => _ = cx.ops.add_port(end),
            Self::RemovePort(id, held) => {
                let Some(port) = cx.ops.find_port(id) else {
                    return cx.notify(Notice::Garbage(held));
                };
                cx.ops.port(port).requests.look();
                all.accept_all(port);
                all.cx.ops.port(port).orphaned = Some(held);
                all.cancel_all(port);
                all.cx.sweep_ports();
            }
            Self::AddTask(number, task) => tasks.add(number, task, cx.now),
            Self::AddRail(peer, end, primary) => match tasks.of(peer, cx.now) {
                Some(Task { conn: Some(conn), rail, .. }) => {
                    conn.add_rail(cx, end, primary.is_some());
                    assert!(
                        rail.is_none() || primary.is_none(),
                        "a primary follows the last one's end"
                    );
                    *rail = primary.or(rail.take());
                }
                _ => {
                    end.refuse(cx);
                    primary.into_iter().for_each(|primary| cx.discard(primary));
                }
            },
            Self::ShutRail { peer, rail, cause, is_drained } => {
                all.with_conn(peer, |conn, _| conn.shut_rail(rail, cause, is_drained));
            }
            Self::AddNearest(peer, nearest) => match tasks.conn(peer, cx.now) {
                Some(conn) => *conn.nearest() = Some(nearest),
                None => cx.discard(nearest),
            },
            Self::AnswerDemand(peer, sites) => {
                all.with_conn(peer, |conn, _| conn.nearest().as_mut().map(|it| it.answer(sites)));
            }
            Self::RefuseImport(peer, grant) => {
                all.with_conn(peer, |conn, cx| conn.refuse_import(cx, grant));
            }
            Self::Flush(peer, waiter) => {
                let displaced = match tasks.of(peer, cx.now) {
                    Some(task) => task.flush_waiter.replace(waiter),
                    None => Some(waiter),
                };
                displaced.into_iter().for_each(|waiter| cx.notify(Notice::Garbage(waiter)));
            }
            Self::LosePeer(peer, cause) => {
                let Some(task) = tasks.of(peer, cx.now) else { return };
                task.conn.iter_mut().for_each(|conn| conn.abort_unissued(cx, cause));
                (0..LAST_PASSES).find(|_| task.step(cx, &mut ()) + task.step(cx, &mut ()) == 0);
                task.conn.iter_mut().for_each(|conn| conn.lose(cx, cause));
                tasks.note_departure(peer, cause);
                all.fail_gated(peer, cause);
            }
            Self::ForgetPeer(peer) => {
                all.with_conn(peer, |conn, cx| conn.receiver().forget_messages(cx));
            }
            Self::AddCopier(gpu, copier) => cx.gpus.add(gpu, copier),
            Self::AddStaging(gpu, staging) => cx.gpus.add_staging(gpu, staging, cx.now),
            Self::Barrier(garbage) => cx.discard_after_launches(garbage),
            #[cfg(feature = "testkit")]
            Self::Panic => panic!("a test asked this worker to panic"),
        }
    }
}
