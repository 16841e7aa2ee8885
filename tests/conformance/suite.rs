//! Runs lists of cases in every setup, and says what to expect of each setup.

use std::panic::{AssertUnwindSafe, catch_unwind};

#[cfg(feature = "testkit")]
use spinlane::testkit::Allocator;
use spinlane::{Drive, Fault, Message, Path, Receive, Region, Remote, Token, Transport, Write};

use crate::support::{GUARD, Memory, Setup, Side, assert_same, both, contents, is_child, nic_info};

pub type Case = (&'static str, fn(&mut Side));

/// Makes a test of these cases for each transport.
///
/// - `on_any_memory`: on every pairing of host and GPU memory, and on the self peer.
/// - `on_engine_memory`: on host memory of the engine, and on the self peer.
/// - `between_processes`: on host memory of the engine.
macro_rules! suite {
    (
        $(on_any_memory: [$($any:ident),+ $(,)?],)?
        $(on_engine_memory: [$($engine:ident),+ $(,)?],)?
        $(between_processes: [$($apart:ident),+ $(,)?],)?
    ) => {
        fn over(transport: spinlane::Transport) {
            $crate::suite::on_host(
                transport,
                &[$($((stringify!($any), $any)),+)?],
                &[$($((stringify!($engine), $engine)),+)?],
                &[$($((stringify!($apart), $apart)),+)?],
            );
        }

        #[test]
        fn on_shm() {
            over(spinlane::Transport::Shm);
        }

        #[test]
        fn on_tcp() {
            over(spinlane::Transport::Tcp);
        }

        #[test]
        fn on_itself() {
            over(spinlane::Transport::Local);
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn on_verbs() {
            over(spinlane::Transport::Verbs);
        }

        $(mod on_gpu {
            use spinlane::{Drive, Transport};

            use $crate::suite::{Case, on_gpu};

            const CASES: &[Case] = &[$((stringify!($any), super::$any)),+];

            #[test]
            #[ignore = "needs a GPU"]
            fn over_shm() {
                on_gpu(Transport::Shm, &[Drive::Thread], CASES);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn over_shm_inline() {
                on_gpu(Transport::Shm, &[Drive::Inline], CASES);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn over_tcp() {
                on_gpu(Transport::Tcp, &[Drive::Thread], CASES);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn over_tcp_inline() {
                on_gpu(Transport::Tcp, &[Drive::Inline], CASES);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn to_itself() {
                on_gpu(Transport::Local, &[Drive::Thread, Drive::Inline], CASES);
            }
        })?
    };
}

pub fn on_host(transport: Transport, any: &[Case], engine: &[Case], apart: &[Case]) {
    use Memory::{Caller, Engine};
    let pairings: &[_] = match transport {
        Transport::Shm => &[[Engine, Engine], [Engine, Caller], [Caller, Caller]],
        Transport::Local => &[[Engine, Engine], [Caller, Caller]],
        _ => &[[Engine, Caller]],
    };
    let apart = if transport == Transport::Local { &[] } else { apart };
    let mut rounds = Vec::new();
    let mut setups = Setup::drives(transport);
    if matches!(transport, Transport::Shm | Transport::Tcp) {
        setups.push(Setup::two_pollers(transport));
    }
    for setup in setups {
        for &[first, second] in pairings {
            rounds.extend(any.iter().map(|&case| (setup.clone().memory(first, second), case)));
        }
        rounds.extend(engine.iter().chain(apart).map(|&case| (setup.clone(), case)));
    }
    run(rounds);
}

pub fn on_gpu(transport: Transport, drives: &[Drive], cases: &[Case]) {
    use Memory::{Caller, Engine, Gpu};
    let pairings = [
        [Gpu, Gpu],
        [Engine, Gpu],
        [Caller, Gpu],
        #[cfg(feature = "testkit")]
        [Memory::CallerGpu(Allocator::Middle), Memory::CallerGpu(Allocator::Mapped)],
        #[cfg(feature = "testkit")]
        [Memory::CallerGpu(Allocator::Pooled), Memory::CallerGpu(Allocator::Managed)],
    ];
    let pairings = match transport {
        Transport::Local => {
            let kinds = pairings[2..].as_flattened().iter().filter(|kind| kind.is_on_gpu());
            kinds.map(|&kind| [kind; 2]).collect()
        }
        _ => pairings.to_vec(),
    };
    let mut rounds = Vec::new();
    for &drive in drives {
        for &[first, second] in &pairings {
            let setup = Setup::new(transport, drive).memory(first, second);
            rounds.extend(cases.iter().map(|&case| (setup.clone(), case)));
        }
    }
    if drives == [Drive::Thread] {
        for &[first, second] in &pairings[..2] {
            let setup = Setup::two_pollers(transport).memory(first, second);
            rounds.extend(cases.iter().map(|&case| (setup.clone(), case)));
        }
    }
    run(rounds);
}

/// Goes on after a failure, but not with the case that failed.
pub fn run(rounds: Vec<(Setup, Case)>) {
    let mut failed = Vec::new();
    for (setup, (name, case)) in rounds {
        if failed.contains(&name) {
            crate::support::skip(&setup);
            continue;
        }
        // Only a case that freezes its peer wants it shut out. An inline side that is busy
        // checking bytes, on a slow machine, must not be.
        let setup = if name.contains("frozen") { setup } else { setup.patient() };
        // Nor must a slow peer cost a message that was sent before a close.
        let setup = if name.contains("sent_before") { setup.set("linger", "4s") } else { setup };
        let round = || {
            both(&setup, |side| {
                case(side);
                assert!(!side.port.has_operations(), "the case left a completion behind");
            });
        };
        if is_child() {
            round();
            continue;
        }
        print!("{name}: ");
        if catch_unwind(AssertUnwindSafe(round)).is_err() {
            failed.push(name);
        }
    }
    assert!(failed.is_empty(), "these failed: {failed:?}");
}

/// Writes until a link that a frozen peer has cost is back.
#[track_caller]
pub fn write_once_linked(side: &mut Side, from: &Region, to: &Remote) -> Result<(), Fault> {
    let mut result = Ok(());
    side.until("the link is back", |side| {
        result = side.port.attempt(Write::new(from, to).visible()).result;
        !is_cut(side, result)
    });
    result
}

/// Whether this is how an operation ends when its link is cut, which only verbs ever needs.
pub fn is_cut(side: &Side, result: Result<(), Fault>) -> bool {
    side.setup.transport == Transport::Verbs
        && matches!(result, Err(Fault::ShutOut | Fault::LinkDown | Fault::Verbs { .. }))
}

/// A length beyond the inbox and a link's window. On the faster transports it is also beyond the
/// length from which copies bypass the caches.
pub fn large(side: &Side) -> usize {
    if side.setup.transport == Transport::Verbs { 1_200_001 } else { 4_400_001 }
}

/// The path from one kind of memory to another, for pieces that deserve a work request each.
pub fn best_path(side: &Side, source: Memory, destination: Memory) -> Path {
    match (side.setup.transport, source, destination.is_on_gpu()) {
        (Transport::Local, ..) => Path::Local,
        (Transport::Verbs, ..) if nic_info().rdma_read => Path::Rdma,
        (Transport::Shm, Memory::Engine, _) => Path::Mapped,
        (Transport::Shm, Memory::Gpu, true) => Path::CudaIpc,
        #[cfg(feature = "testkit")]
        (Transport::Shm, Memory::CallerGpu(Allocator::Middle), true) => Path::CudaIpc,
        _ => Path::Packed,
    }
}

/// Checks that a [guarded](Side::guarded) region holds these bytes at these offsets, and no others.
#[track_caller]
pub fn assert_holds<'a>(region: &Region, parts: impl IntoIterator<Item = (u64, &'a [u8])>) {
    let mut expected = vec![GUARD; region.len() as usize];
    for (offset, bytes) in parts {
        expected[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    }
    assert_same(&contents(region), &expected);
}

/// Starts a short message to the other side.
#[track_caller]
pub fn say(side: &mut Side, bytes: &[u8]) -> Token {
    side.port.start(Message::bytes(&side.peer, bytes))
}

/// The next short message from the other side.
#[track_caller]
pub fn next_message(side: &mut Side, scratch: &Region) -> Vec<u8> {
    let len = side.port.run(Receive::new(scratch).from(&side.peer)).value;
    let mut bytes = vec![0; len as usize];
    scratch.read(0, &mut bytes).unwrap();
    bytes
}
