//! Registration and endpoint addresses, on the fake NIC.

use std::os::fd::AsFd;

use super::on_fake::Fakes;
use super::*;
use crate::config::Partition;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::verbs::LinkLayer;
use crate::sys::verbs::fake::{FakeFabric, FakeSpec};

type End = (FakeSpec, VerbsSettings);

fn pair(first: End, second: End) -> Fakes {
    Fakes::on(FakeFabric::new(0), [first, second])
}

fn with(spec: FakeSpec) -> Fakes {
    pair((spec.clone(), cramped()), (spec, cramped()))
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, kind: ErrorKind, hint: &str) {
    let error: Error = outcome.err().expect("it was accepted");
    assert!(error.kind() == kind && error.to_string().contains(hint), "{error:?}");
}

fn connect(fakes: &Fakes) -> Result<VerbsLink> {
    Endpoint::new(fakes.nic(0))?.connect(&Endpoint::new(fakes.nic(1))?.address())
}

#[test]
fn direct_posting_is_refused_on_any_nic_but_mlx5() {
    let direct = (FakeSpec::default(), VerbsSettings { direct: true, ..cramped() });
    let fakes = pair(direct, (FakeSpec::default(), cramped()));
    assert_refused(self_test(fakes.nic(0)), ErrorKind::Unsupported, "it is no mlx5 device");
    assert_refused(Endpoint::new(fakes.nic(0)), ErrorKind::Verbs, "it is no mlx5 device");
    self_test(fakes.nic(1)).unwrap();
}

#[test]
fn gpu_memory_moves_by_dma_buf_and_by_peer_memory() {
    for by_dma_buf in [true, false] {
        let spec =
            FakeSpec { has_dma_buf: by_dma_buf, has_peer_memory: !by_dma_buf, ..<_>::default() };
        let fakes = with(spec);
        let mut rig = Rig::new(&fakes, 0);
        let memory = Mapping::anonymous(8192).unwrap();
        let start = memory.span().ptr as u64;
        fakes.fabric.declare_gpu(start..start + 8192);
        let fd = fakes.fabric.export_dma_buf(start..start + 8192).unwrap();
        let dma_buf = Source::DmaBuf { fd: fd.as_fd(), offset: 100, len: 8000, iova: 4196 };
        let peer_memory = Source::PeerMemory { address: start + 100, len: 8000 };
        let (works, fails, hint) = match by_dma_buf {
            true => (dma_buf, peer_memory, "nvidia-peermem"),
            false => (peer_memory, dma_buf, "dma-buf"),
        };
        // SAFETY: The memory outlives its registrations.
        let register = |source| unsafe { fakes.nic(0).register(source, true, true) };
        assert_refused(register(fails), ErrorKind::Unsupported, hint);
        let (gpu, remote) = (register(works).unwrap(), rig.area(1, 64));
        let (local, key, bytes) = (gpu.local(), remote.registration.remote(), remote.bytes());

        // Both are short enough to go inline, which they must not.
        let pieces = [(Direction::Read, 0, 40), (Direction::Write, 40, 8)];
        for (direction, source, destination) in pieces {
            let batch = Batch::single(Piece { source, destination, len: 8 });
            // SAFETY: The registrations outlive the work.
            assert_eq!(unsafe { rig.links[0].post(direction, batch, local, key, false) }, 1);
            rig.complete();
        }
        rig.signal();
        assert_eq!(read(memory.span())[140..148], bytes[..8]);
        assert_eq!(remote.bytes()[8..16], bytes[..8]);
        drop((rig, gpu, remote));
        fakes.finish();
    }
}

#[test]
fn registration_keeps_to_the_limits() {
    let mut spec = FakeSpec::default();
    spec.limits.max_registration_bytes = 1 << 20;
    let fakes = with(spec);
    // SAFETY: None of these ranges is ever registered.
    let register =
        |address, len| unsafe { fakes.nic(0).register(Source::Host { address, len }, true, true) };
    assert_refused(register(4096, 2 << 20), ErrorKind::Limit, "2 MiB on fake0: its limit is 1 MiB");
    assert_refused(register(u64::MAX, 2), ErrorKind::InvalidInput, "wraps");
    let _empty = register(8, 0).unwrap();
    assert_eq!(fakes.fabric.live().registrations, 0);
}

#[test]
fn eight_links_and_their_queues_fit_in_8_mib() {
    let spec = FakeSpec { locked_limit_bytes: Some(8 << 20), ..FakeSpec::default() };
    let fakes = pair((spec, VerbsSettings::default()), Default::default());
    let links: Vec<_> = (0..8).map(|_| connect(&fakes).unwrap()).collect();
    assert_refused(
        connect(&fakes),
        ErrorKind::LockedMemory,
        "limit is 8 MiB; raise it with ulimit",
    );
    drop(links);
    fakes.finish();
}

#[test]
fn the_queue_pairs_for_reads_follow_the_line_and_the_limits() {
    let read_pairs = |change: &dyn Fn(&mut FakeSpec, &mut VerbsSettings)| {
        let mut end = End::default();
        change(&mut end.0, &mut end.1);
        let fakes = pair(end, End::default());
        Rig::new(&fakes, 0).signal();
        Endpoint::new(fakes.nic(0)).unwrap().address().read_pairs
    };
    let at = |gbps| read_pairs(&|spec, _| spec.timing.line_gbps = gbps);
    assert_eq!([0.0, 25.0, 100.0, 200.0, 400.0, 800.0, 1600.0].map(at), [1, 1, 2, 4, 8, 16, 16]);
    assert_eq!(read_pairs(&|spec, _| spec.limits.max_reads_out = 8), 16);
    assert_eq!(read_pairs(&|spec, _| spec.limits.max_queue_pairs = 512), 2);
    assert_eq!(read_pairs(&|spec, _| spec.limits.max_completion_depth = 40), 1);
    assert_eq!(read_pairs(&|_, settings| settings.qps = 4), 2);
    assert_eq!(read_pairs(&|_, settings| settings.read_qps = Some(3)), 3);
}

#[test]
fn ends_that_cannot_talk_say_why() {
    let spec = FakeSpec::default;
    let infiniband = FakeSpec { link_layer: LinkLayer::InfiniBand, ..spec() };
    let keys = |keys: &[u16]| FakeSpec { partition_keys: keys.to_vec(), ..spec() };
    let gid = |index| VerbsSettings { gid_index: Some(index), ..cramped() };
    let pkey = VerbsSettings { pkey: Some(Partition::Key(5)), ..cramped() };
    for (end, kind, hint) in [
        ((infiniband, cramped()), ErrorKind::Config, "is InfiniBand and the peer is RoCE v2"),
        ((spec(), gid(2)), ErrorKind::Config, "is RoCE v1 and the peer is RoCE v2; set gid_index"),
        ((spec(), gid(1)), ErrorKind::Config, "different IP versions"),
        ((spec(), gid(9)), ErrorKind::Config, "one of [0, 1, 2, 3]"),
        ((keys(&[0x8005]), cramped()), ErrorKind::Config, "P_Key 0x8005"),
        ((spec(), pkey.clone()), ErrorKind::Config, "no member of partition 0x0005"),
        (
            (FakeSpec { max_message_bytes: 512, ..spec() }, cramped()),
            ErrorKind::Unsupported,
            "short",
        ),
    ] {
        assert_refused(connect(&pair(end, (spec(), cramped()))), kind, hint);
    }
    let limited = || (keys(&[0xffff, 5]), pkey.clone());
    assert_refused(connect(&pair(limited(), limited())), ErrorKind::Config, "full member");
    Rig::new(&pair(limited(), (keys(&[0, 5, 0x8005]), pkey.clone())), 0).signal();
    let second = VerbsSettings { pkey: Some(Partition::Index(1)), ..cramped() };
    Rig::new(&pair(limited(), (keys(&[0xffff, 0x8005]), second)), 0).signal();
}

#[test]
fn with_no_pkey_set_a_port_joins_the_first_partition_of_which_it_is_a_full_member() {
    let fakes = with(FakeSpec { partition_keys: vec![0x7fff, 0x8005, 0x8006], ..<_>::default() });
    assert_eq!(Endpoint::new(fakes.nic(0)).unwrap().address().partition_key, 0x8005);
    Rig::new(&fakes, 0).signal();
    let limited = FakeSpec { partition_keys: vec![0x8000, 0x7fff], ..<_>::default() };
    Rig::new(&pair((limited, cramped()), (FakeSpec::default(), cramped())), 0).signal();
}

#[test]
fn an_address_with_any_byte_changed_is_refused_or_harmless() {
    let fakes = Fakes::plain(0);
    let peer = Endpoint::new(fakes.nic(1)).unwrap();
    let bytes = postcard::to_stdvec(&peer.address()).unwrap();
    assert_eq!(postcard::from_bytes::<EndpointAddress>(&bytes).unwrap(), peer.address());
    let mut refused = 0;
    for (index, value) in (0..bytes.len()).flat_map(|at| [0, 1, 0x7f, 0xff].map(|to| (at, to))) {
        let mut changed = bytes.clone();
        changed[index] = value;
        let Ok(address) = postcard::from_bytes::<EndpointAddress>(&changed) else { continue };
        match Endpoint::new(fakes.nic(0)).unwrap().connect(&address) {
            Ok(mut link) => {
                assert!((2048..=4096).contains(&link.slot_bytes(Lane::Bulk)));
                assert!(send(&mut link, Lane::Bulk, b"hello") && link.flush().is_ok());
            }
            Err(error) => refused += usize::from(error.kind() == ErrorKind::Connect),
        }
    }
    assert!(refused > 10);
    drop(peer);
    fakes.finish();
}

#[test]
fn a_peer_that_returns_too_many_credits_breaks_the_protocol() {
    let fakes = Fakes::plain(0);
    let mut rig = Rig::new(&fakes, 0);
    assert!(send(&mut rig.links[0], Lane::Message, b"sound"));
    assert!(send(&mut rig.links[0], Lane::Bulk, b"unsound"));
    rig.links[0].sends[Lane::Bulk as usize].piggyback(1);
    rig.links[0].flush().unwrap();
    assert_eq!(rig.fault(1), Fault::Protocol);
    assert!(rig.links[1].arrived(Lane::Bulk).is_none());
}
