//! Regions that peers on one host map of each other, and what a target hears of failed writes.

use super::*;

fn is_mapped(importer: &Peer, region: Id) -> bool {
    importer.state.imported.get(region).is_some_and(|window| window.rights == Rights::READ)
}

#[test]
fn a_region_is_exported_on_first_use_and_withdrawn_when_it_goes() {
    // With one id to spare, each source takes the index of the last.
    let (client, server) = (start(builder().set("max_regions", "2").unwrap()), start(listening()));
    let (ours, theirs) = join(&client, &server);
    let target = server.allocate(1 << 20, Place::Host).unwrap();
    let grant = theirs.grant(&target, Rights::READ | Rights::WRITE).unwrap();
    let (remote, mut port) = (ours.import(grant.descriptor()).unwrap(), client.port(1).unwrap());
    for round in 1..=5 {
        let source = client.allocate(1 << 20, Place::Host).unwrap();
        source.write(99, &[round]).unwrap();
        let write = Write::new(&source, &remote).forbid(Path::Packed);
        assert_eq!(run(&mut port, write).unwrap(), Some(Path::Mapped));
        let (id, mut byte) = (source.memory().id, [0]);
        target.read(99, &mut byte).unwrap();
        assert_eq!((byte, is_mapped(&theirs, id)), ([round], true));
        drop(source);
        eventually("it is withdrawn", || !is_mapped(&theirs, id));
    }
    let copy = client.adopt(vec![0; 1 << 20]).unwrap();
    assert_eq!(run(&mut port, Read::new(&remote, &copy)).unwrap(), Some(Path::Mapped));
    assert_eq!(run(&mut port, Write::new(&copy, &remote)).unwrap(), Some(Path::Packed));
}

#[test]
fn a_dead_grant_exports_nothing_and_leaves_the_region_open_to_the_next() {
    let (client, server) = (start(builder()), start(listening()));
    let (ours, theirs) = join(&client, &server);
    let [near, far] =
        [&client, &server].map(|engine| engine.allocate(1 << 20, Place::Host).unwrap());
    let [dead, live] = [(); 2].map(|()| theirs.grant(&far, Rights::READ).unwrap());
    let [stale, fresh] = [&dead, &live].map(|grant| ours.import(grant.descriptor()).unwrap());
    drop(dead);
    let mut port = client.port(1).unwrap();
    assert_error(run(&mut port, Read::new(&stale, &near)), ErrorKind::Fault(Fault::Revoked), &[]);
    assert!(!is_mapped(&ours, far.memory().id));
    assert_eq!(run(&mut port, Read::new(&fresh, &near)).unwrap(), Some(Path::Mapped));
}

#[test]
fn the_target_of_a_failed_write_is_told() {
    let server = start(listening().drive(Drive::Inline));
    let client = start(builder().transport(Transport::Tcp).grace(Duration::from_millis(1)));
    let (ours, theirs) = join(&client, &server);
    let [near, far] =
        [&client, &server].map(|engine| engine.allocate(1 << 20, Place::Host).unwrap());
    let grant = theirs.grant(&far, Rights::WRITE).unwrap();
    let remote = ours.import(grant.descriptor()).unwrap();
    // Nothing moves at the target while its port is not polled.
    let (mut port, _idle) = (client.port(1).unwrap(), server.port(1).unwrap());
    let write = Write::new(&near, &remote).timeout(Duration::from_millis(500));
    assert_error(run(&mut port, write), ErrorKind::Fault(Fault::TimedOut), &[]);
    let told = await_event(&server, |event| match event {
        PeerEvent::WriteFailed { peer, grant, cause } => Some((peer, grant, cause)),
        _ => None,
    });
    assert_eq!(told, (theirs.id(), grant.id(), Fault::TimedOut));
}
