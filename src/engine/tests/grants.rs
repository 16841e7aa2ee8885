//! Every way to end a grant returns only once its memory is quiet, whatever state the engine is in.

use super::*;

const PAGE: u64 = 4096;
const PAGES: u32 = 32;

/// An owner and a writer, for each drive of the owner on each transport.
fn on_every_pair(case: impl Fn(Engine, Engine)) {
    for drive in [Drive::Thread, Drive::Inline] {
        for transport in [Transport::Shm, Transport::Tcp] {
            let engine = |builder: Builder| start(builder.transport(transport));
            case(engine(listening().drive(drive)), engine(builder()));
        }
        let fabric = Fabric::new(&["a", "b"].map(|name| (name, FakeSpec::default())));
        let engine =
            |builder: Builder, nic| fabric.start(builder.transport(Transport::Verbs), &[nic]);
        case(engine(listening().drive(drive), "a"), engine(builder(), "b"));
    }
}

/// What a case may use to end the grant.
struct Owner<'a> {
    engine: &'a Engine,
    peer: &'a Peer,
    port: &'a mut Port,
    region: &'a Region,
    grant: Grant,
}

/// Ends a grant under a write that would go on for ever, clears the pages, and expects them to stay
/// clear. An inline owner's port is not polled in between, and is polled and dropped afterwards.
fn ends_the_write(end: impl Fn(Owner<'_>)) {
    on_every_pair(|engine, writer| {
        let (to_owner, peer) = join(&writer, &engine);
        let len = PAGE * u64::from(PAGES);
        let source = writer.adopt(vec![0xaa; len as usize]).unwrap();
        let region = engine.allocate(len, Place::Host).unwrap();
        let grant = peer.grant(&region, Rights::WRITE).unwrap();
        let numbers: Vec<_> = (0..PAGES).collect();
        let backwards: Vec<_> = (0..PAGES).rev().collect();
        let plan = Pages::new(PAGE).layers(1 << 24, 0, 0).plan(&numbers, &backwards).unwrap();
        let (mut port, mut theirs) = (engine.port(2).unwrap(), writer.port(1).unwrap());
        let remote = to_owner.import(grant.descriptor()).unwrap();
        let write = theirs.submit(Write::plan(&source, &remote, &plan)).unwrap();
        let contents = || {
            let mut bytes = vec![0; len as usize];
            region.read(0, &mut bytes).unwrap();
            bytes
        };
        eventually("the write lands", || {
            port.drain().for_each(drop);
            contents().contains(&0xaa)
        });
        end(Owner { engine: &engine, peer: &peer, port: &mut port, region: &region, grant });
        region.write(0, &vec![0; len as usize]).unwrap();
        eventually("the write has failed", || {
            port.drain().for_each(drop);
            theirs.poll(write).unwrap().map(|done| done.result.unwrap_err()).is_some()
        });
        drop(port);
        assert!(!contents().contains(&0xaa), "a byte landed over {}", peer.transport());
    });
}

fn fill(port: &mut Port) {
    while port.submit(Signal::wait(0, 1)).is_ok() {}
}

#[test]
fn revoking_needs_no_port() {
    ends_the_write(|it| it.grant.revoke(LONG).unwrap());
}

#[test]
fn revoking_can_be_polled() {
    ends_the_write(|it| eventually("it is quiet", || it.grant.revoke(Duration::ZERO).is_ok()));
}

#[test]
fn closing_a_region_waits_for_a_grant_that_was_dropped() {
    ends_the_write(|it| {
        drop(it.grant);
        it.region.close(LONG).unwrap();
        let later = it.peer.grant(&it.region.clone(), Rights::READ);
        assert_error(later, ErrorKind::InvalidInput, &["the region is closed"]);
    });
}

#[test]
fn closing_a_peer_waits_for_its_grants() {
    ends_the_write(|it| {
        it.peer.close();
        it.grant.revoke(Duration::ZERO).unwrap();
    });
}

#[test]
fn a_shutdown_waits_for_every_grant() {
    ends_the_write(|it| {
        it.engine.shutdown();
        it.region.close(Duration::ZERO).unwrap();
    });
}

#[test]
fn a_revocation_succeeds_while_another_thread_shuts_the_engine_down() {
    ends_the_write(|it| {
        thread::scope(|scope| {
            scope.spawn(|| it.engine.shutdown());
            (0..100).for_each(|_| _ = run(it.port, Revoke::new(&it.grant)).unwrap());
        });
        run(it.port, Revoke::new(&it.grant)).unwrap();
    });
}

#[test]
fn a_full_port_takes_revocations() {
    ends_the_write(|it| {
        fill(it.port);
        let submit = |tag| it.port.submit(Revoke::new(&it.grant).tag(tag)).unwrap();
        let tokens: Vec<_> = (0..100).map(submit).collect();
        assert_eq!((it.port.room(), it.port.in_flight()), (0, 102));
        for (tag, token) in (0..).zip(tokens) {
            let done = it.port.wait(token, LONG).unwrap().unwrap();
            assert_eq!((done.result, done.tag, done.peer), (Ok(()), tag, Some(it.peer.id())));
            assert_eq!(it.port.poll(token).unwrap_err(), Rejection::StaleToken);
        }
        assert_eq!((it.port.room(), it.port.in_flight()), (0, 2));
    });
}

/// The writer is inline and is not polled, so it never confirms.
fn with_a_frozen_peer(grace: Duration, case: impl FnOnce(&Engine, &Region, &Grant)) {
    let fabric = Fabric::new(&["a", "b"].map(|name| (name, FakeSpec::default())));
    let engine = |builder: Builder, nic| fabric.start(builder.transport(Transport::Verbs), &[nic]);
    let owner = engine(listening().grace(grace).deadline(100 * LONG), "a");
    let writer = engine(builder().drive(Drive::Inline), "b");
    let (ours, theirs) = join(&writer, &owner);
    let mut port = writer.port(1).unwrap();
    let region = owner.allocate(PAGE, Place::Host).unwrap();
    let grant = theirs.grant(&region, Rights::WRITE).unwrap();
    let source = writer.allocate(PAGE, Place::Host).unwrap();
    run(&mut port, Write::new(&source, &ours.import(grant.descriptor()).unwrap())).unwrap();
    case(&owner, &region, &grant);
}

#[test]
fn a_blocked_or_polled_revocation_shuts_a_frozen_peer_out_after_the_grace_period() {
    let grace = Duration::from_secs(1);
    with_a_frozen_peer(grace, |_, _, grant| grant.revoke(LONG).unwrap());
    with_a_frozen_peer(grace, |owner, region, _| {
        eventually("it is quiet", || region.close(Duration::ZERO).is_ok());
        assert_eq!(owner.metrics().peers[0].shut_outs, 1);
    });
}

#[test]
fn a_timeout_or_a_cancel_ends_only_the_wait() {
    with_a_frozen_peer(LONG, |owner, region, grant| {
        let short = Duration::from_millis(5);
        assert_eq!(grant.revoke(short), Err(Fault::TimedOut));
        assert_eq!(region.close(short), Err(Fault::TimedOut));
        let mut port = owner.port(2).unwrap();
        let in_a_slot = port.submit(Revoke::new(grant)).unwrap();
        fill(&mut port);
        let [late, cancelled, patient] = [short, LONG, LONG]
            .map(|timeout| port.submit(Revoke::new(grant).timeout(timeout)).unwrap());
        port.cancel(cancelled).unwrap();
        let mut result = |token| port.wait(token, LONG).unwrap().unwrap().result;
        assert_eq!(
            [late, cancelled].map(&mut result),
            [Fault::TimedOut, Fault::Cancelled].map(Err)
        );
        owner.shutdown();
        assert_eq!([in_a_slot, patient].map(result), [Ok(()); 2]);
    });
}

/// An engine that stops drops the notice that a lost peer is quiet, if that is still on its way.
#[test]
fn a_ledger_is_closed_even_if_the_control_thread_never_hears_of_its_peer() {
    let engine = start(builder());
    let settings = engine.control.workers.settings.clone();
    let (workers, mut made) = crate::worker::Workers::new(settings, 0, &[false]).unwrap();
    let introduction = engine.myself().unwrap().state.introduction();
    let state = Arc::new(PeerState::new(&workers.shared, introduction));
    workers.add_peer(&state).unwrap();
    workers.lose_peer(&state, Fault::PeerClosed);
    (0..10).for_each(|pass| _ = made[0].step(pass));
    made.remove(0).conclude(Fault::Shutdown);
    workers.discard();
    assert!(state.ledger.is_closed());
}

#[test]
fn closing_a_region_leaves_the_grants_of_others() {
    let engine = start(builder().set("max_grants", "4096").unwrap());
    let peer = engine.myself().unwrap();
    let [closed, open] = [(); 2].map(|()| engine.allocate(PAGE, Place::Host).unwrap());
    let grant = |region| peer.grant(region, Rights::WRITE).unwrap();
    // Far more than a peer can have at once, and the one that is kept is the oldest.
    let (kept, other) = (grant(&closed), grant(&open));
    (0..2 * engine.control.workers.settings.max_grants).for_each(|round| match round % 64 {
        0 => grant(&closed).revoke(LONG).unwrap(),
        _ => drop(grant(&closed)),
    });
    closed.close(LONG).unwrap();
    let mut port = engine.port(1).unwrap();
    let mut write = |grant: &Grant| {
        run(&mut port, Write::new(open.slice(8..16), &peer.import(grant.descriptor()).unwrap()))
    };
    assert_error(write(&kept), ErrorKind::Fault(Fault::Revoked), &[]);
    write(&other).unwrap();
}

#[test]
fn limits_count_no_grant_or_region_that_was_dropped() {
    for drive in [Drive::Thread, Drive::Inline] {
        let small = builder().set("max_grants", "2").unwrap().set("max_regions", "2").unwrap();
        let engine = start(small.drive(drive));
        let (peer, _idle) = (engine.myself().unwrap(), engine.port(1).unwrap());
        let region = engine.adopt([0; 8]).unwrap();
        (0..2000).for_each(|_| drop(peer.grant(&region, Rights::READ).unwrap()));
        for _ in 0..200 {
            drop(peer.grant(&engine.adopt([0; 8]).unwrap(), Rights::READ).unwrap());
        }
        let _held = [(); 2].map(|()| peer.grant(&region, Rights::READ).unwrap());
        assert_error(peer.grant(&region, Rights::READ), ErrorKind::Limit, &["already has 2"]);
    }
}

/// The pages are unmapped as soon as their owner is dropped, so a later touch ends the test.
#[test]
fn handles_can_be_dropped_in_any_order_under_a_write_and_a_message() {
    let random = std::cell::RefCell::new(fastrand::Rng::with_seed(1));
    for _ in 0..6 {
        on_every_pair(|engine, writer| {
            let (to_owner, peer) = join(&writer, &engine);
            let (len, (witness, is_released)) = (4 << 20, Witness::new());
            let pages = crate::sys::os::memory::Mapping::anonymous(len as usize).unwrap();
            #[allow(unsafe_code)]
            // SAFETY: The mapping is the owner.
            let region =
                unsafe { engine.register(pages.span().ptr, len, (pages, witness)) }.unwrap();
            let grant = peer.grant(&region, Rights::WRITE).unwrap();
            let (mut port, mut theirs) = (engine.port(1).unwrap(), writer.port(2).unwrap());
            let source = writer.allocate(len, Place::Host).unwrap();
            port.submit(Receive::new(&region)).unwrap();
            theirs
                .submit(Write::new(&source, &to_owner.import(grant.descriptor()).unwrap()))
                .unwrap();
            theirs.submit(Message::new(&to_owner, &source)).unwrap();
            let mut handles: [Box<dyn std::any::Any>; 5] = [
                Box::new(engine),
                Box::new(peer),
                Box::new(region),
                Box::new(grant),
                Box::new(port),
            ];
            random.borrow_mut().shuffle(&mut handles);
            drop(handles);
            eventually("the owner is dropped", is_released);
        });
    }
}
