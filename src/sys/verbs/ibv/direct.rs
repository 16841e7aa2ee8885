//! Queues that libibverbs makes, connects and stops, and whose rings we drive ourselves. The link's
//! thread owns them.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::domain::Domain;
use super::mlx5dv::Mlx5;
use super::queues::RealQueues;
use super::thread_domain::ThreadDomain;
use crate::sys::verbs::mlx5::wqe::BLOCK_BYTES;
use crate::sys::verbs::mlx5::{CompletionRing, Doorbell, QueuePair, ReceiveRing, SendRing, Turn};
use crate::sys::verbs::provider::{Path, Queues, Refused, Shape, Stopper};
use crate::sys::verbs::work::{Completion, ReceiveRequest, SendRequest};

/// Its fields are in the order in which they must be dropped.
pub(super) struct DirectQueues {
    pairs: Box<[QueuePair]>,
    completions: CompletionRing,
    stopper: Arc<DirectStopper>,
    verbs: RealQueues,
    _thread_domain: Option<ThreadDomain>,
}

impl DirectQueues {
    pub fn new(domain: Arc<Domain>, shape: &Shape) -> io::Result<Self> {
        let mlx5 = Mlx5::of(&domain.context)?;
        // SAFETY: The device is mlx5.
        let thread_domain = unsafe { ThreadDomain::new(domain.clone()) }.inspect_err(|cause| {
            tracing::info!(nic = domain.context.name, %cause, "a link goes without BlueFlame");
        });
        let (thread_domain, turn) = (thread_domain.ok(), Turn::default());
        let pd = thread_domain.as_ref().map_or(domain.raw(), ThreadDomain::raw);
        // SAFETY: The thread domain is dropped last.
        let verbs = unsafe { RealQueues::in_parent(pd, domain, shape) }?;
        let unknown = |what| io::Error::other(format!("its {what} has a form that is not known"));
        let pair = |pair: usize| {
            // SAFETY: The QP is new, outlives the rings, and is never posted to through libmlx5.
            unsafe {
                let qp = mlx5.qp(verbs.raw_pair(pair))?;
                // Without a thread domain, other threads have the same register.
                let half_bytes =
                    thread_domain.as_ref().map_or(0, |_| qp.half_register_bytes as usize);
                let doorbell =
                    Doorbell::new(qp.records.add(1), qp.register, half_bytes, turn.clone());
                let send =
                    SendRing::new(qp.send.start, qp.send.count, verbs.number(pair), doorbell);
                let send = send.filter(|_| qp.send.stride as usize == BLOCK_BYTES);
                let ring = qp.receive;
                let receive = ReceiveRing::new(ring.start, ring.count, ring.stride, qp.records);
                Ok(QueuePair {
                    send: send.ok_or_else(|| unknown("send queue"))?,
                    receive: receive
                        .ok_or_else(|| unknown("receive queue, as with MLX5_QP_SIGNATURE,"))?,
                })
            }
        };
        let pairs = (0..shape.pairs.len()).map(pair).collect::<io::Result<_>>()?;
        // SAFETY: The CQ is new, outlives the ring, and is never polled or armed through libmlx5.
        let completions = unsafe { CompletionRing::new(mlx5.cq(verbs.raw_completions())?) };
        let completions = completions.ok_or_else(|| unknown("completion queue"))?;
        let stopper = Arc::new(DirectStopper { verbs: verbs.stopper(), is_reset: false.into() });
        Ok(Self { pairs, completions, stopper, verbs, _thread_domain: thread_domain })
    }
}

/// A reset ends all work with no completions, but leaves those that are in the CQ. One of them may
/// hold data for memory that has since been given back, so none is taken any more.
struct DirectStopper {
    verbs: Arc<dyn Stopper>,
    /// Relaxed: whatever tells the link's thread that the reset has ended also orders this.
    is_reset: AtomicBool,
}

impl Stopper for DirectStopper {
    fn stop(&self, pair: usize) -> io::Result<()> {
        self.verbs.stop(pair)
    }

    fn reset(&self, pair: usize) -> io::Result<()> {
        self.is_reset.store(true, Ordering::Relaxed);
        self.verbs.reset(pair)
    }
}

#[inline]
fn accepted(had_room: bool) -> Result<(), Refused> {
    if had_room { Ok(()) } else { Err(Refused::FULL) }
}

impl Queues for DirectQueues {
    fn number(&self, pair: usize) -> u32 {
        self.verbs.number(pair)
    }

    fn inline_bytes(&self, pair: usize) -> u32 {
        self.verbs.inline_bytes(pair)
    }

    fn connect(&mut self, pair: usize, path: &Path) -> io::Result<()> {
        self.verbs.connect(pair, path)
    }

    fn stopper(&self) -> Arc<dyn Stopper> {
        self.stopper.clone()
    }

    unsafe fn post_send(&mut self, pair: usize, chain: *mut SendRequest) -> Result<(), Refused> {
        // SAFETY: The caller vouches for the chain.
        accepted(unsafe { self.pairs[pair].send.post(chain) })
    }

    unsafe fn post_receive(
        &mut self,
        pair: usize,
        chain: *mut ReceiveRequest,
    ) -> Result<(), Refused> {
        // SAFETY: The caller vouches for the chain.
        accepted(unsafe { self.pairs[pair].receive.post(chain) })
    }

    fn send_ring(&mut self, pair: usize) -> Option<&mut SendRing> {
        self.pairs.get_mut(pair).map(|pair| &mut pair.send)
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Option<usize> {
        if !self.completions.has_next() || self.stopper.is_reset.load(Ordering::Relaxed) {
            return Some(0);
        }
        // SAFETY: Whoever posted a request keeps its memory until it has completed, or the reset.
        unsafe { self.completions.poll(&mut self.pairs, completions) }
    }

    fn arm(&mut self) -> Result<(), Refused> {
        // A request that repeats the number of the last event arms nothing.
        self.verbs.clear();
        self.completions.arm(self.verbs.wake_ups());
        Ok(())
    }

    fn clear(&mut self) {
        self.verbs.clear();
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        self.verbs.wake_fd()
    }
}
