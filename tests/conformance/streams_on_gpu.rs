//! Transfers in the order of the host's CUDA streams. Every test here needs a GPU.

use std::process::Command;
use std::time::Duration;

use spinlane::gpu::{Event, Latch, Stream, Trigger};
use spinlane::testkit::{self, Graph};
use spinlane::{
    Drive, ErrorKind, Fault, Message, Pages, Read, Receive, Region, Rights, Signal, Slice,
    Transport, Write,
};

use crate::suite::{Case, run};
use crate::support::{A_WHILE, Memory, Setup, Side, assert_same, contents, verify};

const LEN: usize = 300_000;

/// How long a producer kernel takes before it writes.
const SLOW: Duration = Duration::from_millis(20);

fn on_each_setup(cases: &[Case]) {
    let transports = [Transport::Shm, Transport::Tcp, Transport::Local];
    let setups = transports.into_iter().flat_map(Setup::drives);
    let on_gpu = setups.map(|setup| setup.memory(Memory::Gpu, Memory::Gpu));
    run(on_gpu.flat_map(|setup| cases.iter().map(move |&case| (setup.clone(), case))).collect());
}

macro_rules! gpu_tests {
    ($($case:ident),+ $(,)?) => {
        mod each_setup {$(
            #[test]
            #[ignore = "needs a GPU"]
            fn $case() {
                super::on_each_setup(&[(stringify!($case), super::$case)]);
            }
        )+}
    };
}

gpu_tests!(
    an_ungated_transfer_is_stale,
    a_gated_transfer_is_never_stale,
    a_stream_waits_for_a_token_and_for_a_signal,
    a_failed_transfer_sets_the_status_and_releases_the_stream,
    a_replayed_graph_releases_layer_after_layer,
    transfers_leave_a_capture_valid,
);

/// Sets a part of a region to one value, late. The caller keeps the region until the stream is idle.
fn produce(stream: Stream, region: &Region, (at, len): (usize, usize), value: u8, delay: Duration) {
    assert!((at + len) as u64 <= region.len());
    let address = region.as_ptr() as u64 + at as u64;
    // SAFETY: The range is inside the region, which each case keeps until its stream is idle.
    unsafe { testkit::fill_late(stream, address, len as u64, value, delay) }.unwrap();
}

#[track_caller]
fn assert_all(region: &Region, value: u8) {
    assert_same(&contents(region), &vec![value; region.len() as usize]);
}

fn until_idle(side: &mut Side, stream: Stream) {
    side.until("the stream is idle", |_| testkit::is_idle(stream).unwrap());
}

/// Grants a target, and writes it once, so that nothing is left to be mapped or loaded.
fn warm_target<'a>(
    side: &mut Side,
    source: impl Into<Slice<'a>>,
    target: &Region,
) -> (spinlane::Grant, spinlane::Remote) {
    let grant = side.lend(target, Rights::READ | Rights::WRITE);
    let remote = side.borrow();
    side.port.run(Write::new(source.into(), &remote));
    side.barrier();
    (grant, remote)
}

/// The producer is held until the write has ended, so the outcome depends on no timing.
fn an_ungated_transfer_is_stale(side: &mut Side) {
    let (stream, latch) = (testkit::stream().unwrap(), Latch::new());
    let (source, target) = (side.region(LEN), side.region(LEN));
    let (_grant, remote) = warm_target(side, &source, &target);
    source.write(0, &[1; LEN]).unwrap();
    latch.hold(stream).unwrap();
    produce(stream, &source, (0, LEN), 2, SLOW);
    side.port.run(Write::new(&source, &remote).release(&latch));
    side.barrier();
    assert_all(&target, 1);
    until_idle(side, stream);
    assert_all(&source, 2);
}

fn a_gated_transfer_is_never_stale(side: &mut Side) {
    let stream = testkit::stream().unwrap();
    let [source, written, received, read] = [(); 4].map(|()| side.region(LEN));
    let (_grant, remote) = warm_target(side, &source, &written);
    for value in 1..=3 {
        produce(stream, &source, (0, LEN), value, SLOW);
        // A destination is gated too, or this would overwrite what arrives.
        produce(stream, &received, (0, LEN), 0, SLOW);
        let event = Event::record(stream).unwrap();
        let tokens = [
            side.port.start(Write::new(&source, &remote).after(&event).then_signal(0)),
            side.port.start(Message::new(&side.peer, &source).after(&event)),
            side.port.start(Receive::new(&received).from(&side.peer).after(&event)),
        ];
        drop(event);
        side.port.succeed_all(tokens);
        side.port.run(Signal::wait(0, value.into()));
        produce(stream, &read, (0, LEN), 0, SLOW);
        side.port.run(Read::new(&remote, &read).after(&Event::record(stream).unwrap()));
        until_idle(side, stream);
        [&written, &received, &read].into_iter().for_each(|region| assert_all(region, value));
        side.barrier();
    }
}

/// Behind each hold a kernel overwrites the first half of what arrives, so it shows which came last.
fn a_stream_waits_for_a_token_and_for_a_signal(side: &mut Side) {
    let (stream, latch) = (testkit::stream().unwrap(), Latch::new());
    let (source, target) = (side.region(LEN), side.region(LEN));
    let (_grant, remote) = warm_target(side, &source, &target);
    for by_signal in [false, true] {
        let value = 1 + u8::from(by_signal);
        source.write(0, &[value; LEN]).unwrap();
        let awaited = match by_signal {
            true => side.port.start(Signal::wait(0, 1).release(&latch)),
            false => side.port.start(Receive::new(&target).release(&latch)),
        };
        latch.hold(stream).unwrap();
        produce(stream, &target, (0, LEN / 2), 9, Duration::ZERO);
        side.pause(A_WHILE);
        assert!(!testkit::is_idle(stream).unwrap());
        side.barrier();
        match by_signal {
            true => side.port.run(Write::new(&source, &remote).then_signal(0)),
            false => side.port.run(Message::new(&side.peer, &source)),
        };
        until_idle(side, stream);
        assert_same(&contents(&target), &[[9; LEN / 2], [value; LEN / 2]].concat());
        assert_eq!(latch.status(), Ok(()));
        side.port.succeed(awaited);
        side.barrier();
    }
}

fn a_failed_transfer_sets_the_status_and_releases_the_stream(side: &mut Side) {
    let (stream, latch) = (testkit::stream().unwrap(), Latch::new());
    let (source, target) = (side.region(LEN), side.region(LEN));
    let (grant, remote) = warm_target(side, &source, &target);
    side.port.run(spinlane::Revoke::new(&grant));
    side.barrier();
    let status = latch.status_address(0).unwrap();
    latch.hold(stream).unwrap();
    let read = side.port.start(Read::new(&remote, &source).release(&latch));
    until_idle(side, stream);
    assert_eq!(latch.status(), Err(Fault::Revoked));
    assert_ne!(testkit::read(status, 4).unwrap(), [0; 4]);
    assert_eq!(side.port.end(read).result, Err(Fault::Revoked));
}

fn a_replayed_graph_releases_layer_after_layer(side: &mut Side) {
    const LAYERS: u32 = 4;
    const LAYER: usize = 16 * 4096;
    let (stream, trigger) = (testkit::stream().unwrap(), Trigger::new());
    let [source, target] = [(); 2].map(|()| side.region(LAYERS as usize * LAYER));
    let (_grant, remote) = warm_target(side, &source, &target);
    let (pages, reversed): (Vec<u32>, Vec<u32>) = (0..16).zip((0..16).rev()).unzip();
    let layout = Pages::new(4096).layers(LAYERS, LAYER as u64, LAYER as u64);
    let plan = layout.plan(&pages, &reversed).unwrap();
    let forward = || {
        (0..LAYERS as usize).try_for_each(|layer| {
            produce(stream, &source, (layer * LAYER, LAYER), layer as u8 + 1, SLOW / 4);
            trigger.bump_on(stream)
        })
    };
    let graph = Graph::capture(stream, forward).unwrap();
    for replay in 0..3 {
        for region in [&source, &target] {
            region.write(0, &[0; LAYERS as usize * LAYER]).unwrap();
        }
        side.barrier();
        let send = |layer: u32| {
            let (part, bumps) =
                (plan.layers(layer..layer + 1).unwrap(), replay * LAYERS + layer + 1);
            let write = Write::plan(&source, &remote, &part).then_signal(layer);
            side.port.start(write.after_trigger(&trigger, bumps.into()))
        };
        let writes: Vec<_> = (0..LAYERS).map(send).collect();
        side.port.assert_pending(writes[0]);
        graph.replay(stream).unwrap();
        for layer in 0..LAYERS {
            side.port.run(Signal::wait(layer, (replay + 1).into()));
            assert_same(
                &contents(&target)[layer as usize * LAYER..][..LAYER],
                &[layer as u8 + 1; LAYER],
            );
        }
        side.port.succeed_all(writes);
        until_idle(side, stream);
    }
}

/// The first transfers of these regions fall in the capture, and with them all mapping.
fn transfers_leave_a_capture_valid(side: &mut Side) {
    let stream = testkit::stream().unwrap();
    let (source, doomed) = (side.filled(LEN, side.seed(0)), side.region(LEN));
    let [written, received, marked] = [(); 3].map(|()| side.region(LEN));
    let _grant = side.lend(&written, Rights::WRITE);
    let remote = side.borrow();
    let captured = Graph::capture(stream, || {
        produce(stream, &marked, (0, LEN), 7, Duration::ZERO);
        side.barrier();
        side.port.run(Write::new(&doomed, &remote));
        drop(doomed);
        let tokens = [
            side.port.start(Write::new(&source, &remote)),
            side.port.start(Message::new(&side.peer, &source)),
            side.port.start(Receive::new(&received)),
        ];
        side.port.succeed_all(tokens);
        side.pause(A_WHILE);
        side.barrier();
        Ok(())
    });
    assert_all(&marked, 0);
    captured.unwrap().replay(stream).unwrap();
    until_idle(side, stream);
    assert_all(&marked, 7);
    [&written, &received].into_iter().for_each(|region| verify(region, side.their_seed(0)));
}

fn a_hold_is_refused(_: &mut Side) {
    let refused = Latch::new().hold(testkit::stream().unwrap()).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Limit, "{refused}");
}

/// CUDA reads the variable as it starts, so the test runs itself again with it.
#[test]
#[ignore = "needs a GPU"]
fn gates_work_and_holds_are_refused_with_one_hardware_queue() {
    const QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
    if std::env::var(QUEUES).as_deref() != Ok("1") {
        let _alone = crate::support::alone();
        let thread = std::thread::current();
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args([thread.name().unwrap(), "--exact", "--ignored"]).env(QUEUES, "1");
        let output = again.output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        return assert!(output.status.success() && text.contains("1 passed"), "{text}");
    }
    let cases: [Case; 3] = [
        ("events", a_gated_transfer_is_never_stale),
        ("triggers", a_replayed_graph_releases_layer_after_layer),
        ("holds", a_hold_is_refused),
    ];
    let setups = [Transport::Shm, Transport::Tcp]
        .map(|transport| Setup::new(transport, Drive::Thread).memory(Memory::Gpu, Memory::Gpu));
    run(setups.iter().flat_map(|setup| cases.map(|case| (setup.clone(), case))).collect());
}
