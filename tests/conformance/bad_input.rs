//! Each mistake gets a typed error that names its cause, starts nothing, and loses nothing.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use spinlane::gpu::Trigger;
use spinlane::{
    Atomic, Descriptor, Drive, Element, Engine, ErrorKind, Message, Nic, Operation, Place, Plan,
    Read, Receive, Reduce, Rejection, Rights, Scatter, Signal, Transport, Write,
};

use crate::suite::assert_holds;
use crate::support::{Setup, Side, TestPort, pair};

suite! {
    on_any_memory: [ranges_and_rights_are_checked],
    on_engine_memory: [
        operations_that_make_no_sense_are_rejected,
        tokens_and_handles_belong_to_their_makers,
        a_damaged_or_foreign_descriptor_is_refused,
    ],
}

#[track_caller]
fn assert_rejected(port: &mut TestPort, operation: impl Operation, reason: Rejection) {
    let before = port.in_flight();
    assert_eq!(port.submit(operation).unwrap_err().reason, reason);
    assert_eq!(port.in_flight(), before);
}

fn ranges_and_rights_are_checked(side: &mut Side) {
    use Rejection::{LocalRange, MissingRights, NeedsHostMemory, RemoteRange};
    let (local, target, pool) = (side.region(64), side.guarded(96), side.pool(1, 65));
    let _grants =
        [Rights::WRITE, Rights::READ].map(|rights| side.lend(target.slice(16..80), rights));
    let (writable, readable) = (side.borrow(), side.borrow());
    let on_atomics = if side.their_memory().is_on_gpu() { NeedsHostMemory } else { MissingRights };
    let port = &mut side.port;
    for offset in [1, 65, 1 << 32, u64::MAX - 63, u64::MAX] {
        assert_rejected(port, Write::new(&local, &writable).at(offset), RemoteRange);
        assert_rejected(port, Read::new(&readable, &local).at(offset), RemoteRange);
    }
    for (start, end) in [(0, 65), (65, 65), (9, 8), (1, u64::MAX)] {
        assert_rejected(port, Write::new(local.slice(start..end), &writable), LocalRange);
        assert_rejected(port, Message::new(&side.peer, local.slice(start..end)), LocalRange);
        assert_rejected(port, Receive::new(local.slice(start..end)), LocalRange);
        let refused = side.peer.grant(local.slice(start..end), Rights::READ).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::Rejected(LocalRange));
    }
    let from_too_far = Plan::pages(16, &[0, 4], &[0, 1]).unwrap();
    let to_too_far = Plan::ranges([(0, 0, 8), (0, 60, 5)]).unwrap();
    assert_rejected(port, Write::plan(&local, &writable, &from_too_far), LocalRange);
    assert_rejected(port, Write::plan(&local, &writable, &to_too_far), RemoteRange);
    assert_rejected(port, Read::plan(&readable, &local, &from_too_far), RemoteRange);
    assert_rejected(port, Read::plan(&readable, &local, &to_too_far), LocalRange);
    assert_rejected(port, Write::new(&local, &readable), MissingRights);
    assert_rejected(port, Read::new(&writable, &local), MissingRights);
    assert_rejected(port, Atomic::fetch_add(&writable, 0, 1), on_atomics);
    let one_bad = [Write::new(&local, &writable), Write::new(&local, &writable).at(1)];
    assert_rejected(port, Scatter::new(&one_bad), RemoteRange);
    let rejected = port.submit(Write::new(pool.take().unwrap(), &writable)).unwrap_err();
    assert_eq!((rejected.reason, rejected.buf.unwrap().len()), (RemoteRange, 65));

    port.run(Signal::raise(&side.peer, 0));
    port.run(Signal::wait(0, 1));
    assert_holds(&target, []);
}

fn operations_that_make_no_sense_are_rejected(side: &mut Side) {
    use Rejection::{Full, Misaligned, NeedsPeer, NeedsRegion, ReadOnly, TooLong, UnknownSignal};
    static CONSTANT: [u8; 8] = [0; 8];
    // SAFETY: A static lives for ever, and nothing writes it.
    let constant = unsafe { side.engine.register_read_only(CONSTANT.as_ptr(), 8, ()) }.unwrap();
    let (local, pool) = (side.region(64), side.pool(1, 8));
    let _grant = side.lend(&local, Rights::READ | Rights::WRITE | Rights::ATOMIC);
    let remote = side.borrow();
    let (port, peer) = (&mut side.port, &side.peer);
    assert_rejected(port, Message::bytes(peer, &[0; 1025]), TooLong);
    assert_rejected(port, Write::new(&local, &remote).then_send(&[0; 1025]), TooLong);
    assert_rejected(port, Write::new(&local, &remote).then_signal(4096), UnknownSignal);
    assert_rejected(port, Signal::raise(peer, 4096), UnknownSignal);
    assert_rejected(port, Signal::wait(u32::MAX, 1), UnknownSignal);
    assert_rejected(port, Atomic::fetch_add(&remote, 4, 1), Misaligned);
    assert_rejected(port, Atomic::fetch_add(&remote, 64, 1), Rejection::RemoteRange);
    let askew = Receive::new(local.slice(2..)).reduce(Reduce::Sum, Element::F32);
    assert_rejected(port, askew, Misaligned);
    assert_rejected(port, Receive::new(&local).after_trigger(&Trigger::new(), 1), NeedsPeer);
    assert_rejected(port, Receive::new(&constant), ReadOnly);
    assert_rejected(port, Read::new(&remote, &constant), ReadOnly);
    assert_eq!(
        peer.grant(&constant, Rights::WRITE).unwrap_err().kind(),
        ErrorKind::Rejected(ReadOnly)
    );
    assert_rejected(port, Scatter::new(&[Write::new(pool.take().unwrap(), &remote)]), NeedsRegion);
    let too_many: Vec<_> = (0..side.setup.depth).map(|_| Write::new(&local, &remote)).collect();
    assert_rejected(port, Scatter::new(&too_many), Full);
    side.barrier();
}

fn tokens_and_handles_belong_to_their_makers(side: &mut Side) {
    use Rejection::{ForeignHandle, ForeignToken, StaleToken};
    let other = Setup::new(Transport::Shm, Drive::Inline);
    let engine = other.builder(0).start().unwrap();
    let (mut their_port, their_peer) = (TestPort::open(&engine, &other), engine.myself().unwrap());
    let their_region = engine.allocate(8, Place::Host).unwrap();
    let their_grant =
        their_peer.grant(&their_region, Rights::READ | Rights::WRITE | Rights::ATOMIC).unwrap();
    let their_remote = their_peer.import(their_grant.descriptor()).unwrap();
    let (local, port) = (side.region(8), &mut side.port);
    assert_rejected(port, Message::bytes(&their_peer, b""), ForeignHandle);
    assert_rejected(port, Message::new(&side.peer, &their_region), ForeignHandle);
    assert_rejected(port, Receive::new(&local).from(&their_peer), ForeignHandle);
    assert_rejected(port, Write::new(&local, &their_remote), ForeignHandle);
    assert_rejected(port, spinlane::Revoke::new(&their_grant), ForeignHandle);
    let refused = side.peer.grant(&their_region, Rights::READ).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Rejected(ForeignHandle));

    let (stale, foreign) = (port.start(Signal::wait(0, 0)), their_port.start(Signal::wait(0, 0)));
    port.succeed(stale);
    let live = port.start(Signal::wait(0, 0));
    for (token, reason) in [(stale, StaleToken), (foreign, ForeignToken)] {
        let now = std::time::Duration::ZERO;
        assert_eq!(port.poll(token).unwrap_err(), reason);
        assert_eq!(port.wait(token, now).unwrap_err(), reason);
        assert_eq!(port.wait_any(&[live, token], now).unwrap_err(), reason);
        assert_eq!(port.wait_all(&[live, token], now).unwrap_err(), reason);
        assert_eq!(port.cancel(token).unwrap_err(), reason);
    }
    port.succeed(live);
}

fn a_damaged_or_foreign_descriptor_is_refused(side: &mut Side) {
    let region = side.region(8);
    let grant = side.peer.grant(&region, Rights::READ).unwrap();
    let (bytes, text) = (grant.descriptor().to_bytes(), grant.descriptor().to_string());
    let mut errors = vec![Descriptor::from_bytes(&[&bytes[..], &[0]].concat()).unwrap_err()];
    for at in (0..bytes.len()).step_by(5) {
        let mut flipped = bytes.clone();
        flipped[at] ^= 1;
        errors.extend([&flipped, &bytes[..at]].map(|bad| Descriptor::from_bytes(bad).unwrap_err()));
        errors.push(text[..at].parse::<Descriptor>().unwrap_err());
    }
    if side.setup.transport != Transport::Local {
        errors.push(side.peer.import(grant.descriptor()).unwrap_err());
        errors.push(side.engine.myself().unwrap().import(grant.descriptor()).unwrap_err());
    }
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::BadDescriptor, "{error}");
    }
}

#[track_caller]
fn assert_names<T: std::fmt::Debug>(result: spinlane::Result<T>, kind: ErrorKind, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
}

#[test]
fn what_is_not_there_is_named() {
    let builder = || Engine::builder().ignore_environment();
    let unknown = builder().nic(Nic::select("mlx9_9").unwrap());
    assert_names(unknown.start(), ErrorKind::NoDevice, "mlx9_9");
    let outside = builder().nic(Nic::select("shm").unwrap().core(1023));
    assert_names(outside.start(), ErrorKind::CoreNotAllowed, "1023");
    let engine = builder().transport(Transport::Shm).start().unwrap();
    assert_names(engine.port(0), ErrorKind::InvalidInput, "depth");
    assert_names(engine.allocate(8, Place::Gpu(99)), ErrorKind::NoDevice, "99");
    assert_names(Plan::ranges([(u64::MAX, 0, 2)]), ErrorKind::InvalidInput, "overflows");
    assert_names(Plan::pages(1 << 40, &[u32::MAX], &[0]), ErrorKind::InvalidInput, "overflows");
}

/// The child lowers its own limit, and gives up the capability that overrides it.
#[test]
#[ignore = "needs an RDMA device"]
fn a_low_locked_memory_limit_is_named_on_verbs() {
    let refused = |side: &mut Side| {
        let mut allowed = capabilities(None).unwrap();
        allowed.effective.remove(CapabilitySet::IPC_LOCK);
        set_capabilities(None, allowed).unwrap();
        let limit = Rlimit { current: Some(8 << 20), ..getrlimit(Resource::Memlock) };
        setrlimit(Resource::Memlock, limit).unwrap();
        assert_names(side.engine.allocate(9 << 20, Place::Host), ErrorKind::LockedMemory, "ulimit");
        side.port.run(Message::new(&side.peer, &side.region(1 << 16)));
    };
    let receive = |side: &mut Side| {
        assert_eq!(side.port.run(Receive::new(&side.region(1 << 16))).value, 1 << 16);
    };
    pair(&Setup::new(Transport::Verbs, Drive::Thread), receive, refused);
}
