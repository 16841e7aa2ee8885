//! The cases on real devices: `SPINLANE_TEST_NICS`, or rxe0 and rxe1.

use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::*;
use crate::error::ErrorKind;
use crate::testkit::test_link;

/// Only a test that hangs gets this far.
const PATIENCE: Duration = Duration::from_secs(60);

struct Devices {
    nics: [Arc<VerbsNic>; 2],
    start: Instant,
    _turn: MutexGuard<'static, ()>,
}

impl Devices {
    fn named(names: [&str; 2], settings: &VerbsSettings) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let nics = names.map(|name| open(name, 1, settings).unwrap());
        Self { nics, start: Instant::now(), _turn }
    }

    fn open(settings: &VerbsSettings) -> Self {
        let names = std::env::var("SPINLANE_TEST_NICS").unwrap_or_else(|_| "rxe0,rxe1".into());
        let mut names = names.split(',');
        let first = names.next().unwrap();
        Self::named([first, names.next().unwrap_or(first)], settings)
    }
}

impl Network for Devices {
    fn nic(&self, end: usize) -> &Arc<VerbsNic> {
        &self.nics[end]
    }

    fn tick(&self) {
        assert!(self.start.elapsed() < PATIENCE, "the links are stuck");
        std::thread::yield_now();
    }
}

macro_rules! on_devices {
    ($($case:ident),+) => {$(
        #[test]
        #[ignore = "needs an RDMA device"]
        fn $case() {
            for settings in [VerbsSettings::default(), cramped()] {
                let devices = Devices::open(&settings);
                cases::$case(Rig::new(&devices, 1));
            }
        }
    )+};
}
cases::for_each_case!(on_devices);

#[test]
#[ignore = "needs an RDMA device"]
fn devices_are_listed_and_wrong_names_refused() {
    let devices = Devices::open(&cramped());
    let name = devices.nic(0).name();
    let listed = crate::sys::verbs::devices().unwrap();
    let info = listed.iter().find(|nic| nic.name == name).unwrap();
    assert!(info.unsupported.is_none() && info.limits.max_queue_depth > 0);
    assert!(info.ports[0].chosen_gid.is_some() && info.ports[0].rate_gbps > 0.0);
    assert!(devices.nic(0).is_active());
    for (name, port, hint) in [("nonesuch", 1, name), (name, 99, "[1")] {
        let error = open(name, port, &cramped()).err().unwrap();
        assert!(error.kind() == ErrorKind::NoDevice && error.to_string().contains(hint), "{error}");
    }
}

/// The devices 2 and 3 of `test-link`.
fn second_rail() -> Devices {
    Devices::named([&test_link(2, "name"), &test_link(3, "name")], &VerbsSettings::default())
}

/// An order to the device 2, given when this is dropped.
struct Undo(&'static str);

impl Drop for Undo {
    fn drop(&mut self) {
        test_link(2, self.0);
    }
}

mod test_links {
    use super::*;

    const RETRIES_EXCEEDED: u32 = 12;

    #[test]
    #[ignore = "needs an RDMA device"]
    fn no_send_ever_finds_no_receive() {
        let devices = second_rail();
        let counts = || [2, 3].map(|device| test_link(device, "rnr"));
        let before = counts();
        cases::slots_arrive_whole_and_in_order(Rig::new(&devices, 2));
        cases::a_slow_receiver_is_back_pressure(Rig::new(&devices, 2));
        assert_eq!(counts(), before);
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn total_loss_fails_a_probe_and_some_loss_costs_no_byte() {
        let devices = second_rail();
        let mut rig = Rig::new(&devices, 3);
        test_link(2, "loss 100");
        let _undo = Undo("heal");
        rig.links[0].probe();
        assert!(matches!(rig.fault(0), Fault::Verbs { status: RETRIES_EXCEEDED, .. }));
        rig.quieten(0);
        test_link(2, "loss 2");
        cases::pages_land_before_the_slot_behind_them(Rig::new(&devices, 3));
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_port_that_flaps_is_reported_and_used_again() {
        let devices = second_rail();
        let nic = devices.nic(0);
        let wait_for = |event| {
            while !nic.events().contains(&event) {
                devices.tick();
            }
        };
        let gids =
            || devices.nics.each_ref().map(|nic| Some(Endpoint::new(nic).ok()?.address().gid));
        let (before, mut rig) = (gids(), Rig::new(&devices, 4));
        test_link(2, "down");
        let undo = Undo("up");
        wait_for(NicEvent::PortDown);
        assert!(!nic.is_active());
        assert_eq!(Endpoint::new(nic).err().unwrap().kind(), ErrorKind::Connect);
        rig.links[0].probe();
        // With no route, Soft-RoCE may flush the pair and name no cause.
        let fault = rig.fault(0);
        assert!(matches!(fault, Fault::Verbs { .. } | Fault::LinkDown), "{fault}");
        rig.quieten(0);
        drop(undo);
        wait_for(NicEvent::PortUp);
        // The addresses come back a moment after the port.
        while gids() != before {
            devices.tick();
        }
        cases::pages_land_before_the_slot_behind_them(Rig::new(&devices, 4));
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn dropping_busy_links_leaks_nothing() {
        let devices = second_rail();
        let resources = || [2, 3].map(|at| ["qp", "mr", "cq"].map(|kind| test_link(at, kind)));
        let before = resources();
        for seed in 0..20 {
            let mut rig = Rig::new(&devices, seed);
            let (source, target) = (rig.area(0, 1 << 18), rig.area(1, 1 << 18));
            assert!(seed > 0 || resources() != before);
            rig.links.iter_mut().for_each(|link| _ = link.arm());
            rig.post(Direction::Write, whole(1 << 18), &source, &target);
            send(&mut rig.links[0], Lane::Message, b"unread");
            rig.pass();
            rig.links[1].disarm();
            drop(rig);
        }
        assert_eq!(resources(), before);
    }
}

/// The other tests mean more on the emulated NIC only while it is as awkward as these show.
mod emulated {
    use super::*;

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_write_still_lands_after_its_sender_is_quiet() {
        let devices = second_rail();
        let mut rig = Rig::new(&devices, 5);
        let (source, target) = (rig.area(0, 4096), rig.area(1, 4096));
        test_link(2, "delay 300");
        let _undo = Undo("heal");
        rig.post(Direction::Write, whole(4096), &source, &target);
        rig.pass();
        // The NIC makes a pass between two orders, in which it sends the packet.
        (0..2).for_each(|_| _ = test_link(2, "name"));
        rig.quieten(0);
        let sent = source.bytes();
        source.fill(&[0; 4096]);
        while target.bytes() != sent {
            devices.tick();
        }
    }

    /// It has 16 registers for thread domains.
    #[test]
    #[ignore = "needs an RDMA device"]
    fn direct_links_work_with_a_register_of_their_own_and_with_none_left() {
        let devices = Devices::open(&VerbsSettings { direct: true, ..cramped() });
        let rigs = Vec::from_iter((0..18).map(|seed| Rig::new(&devices, seed)));
        rigs.into_iter().step_by(17).for_each(cases::slots_arrive_whole_and_in_order);
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_target_that_stops_keeps_part_of_a_write() {
        const LEN: usize = 16 << 20;
        let devices = second_rail();
        let mut rig = Rig::new(&devices, 6);
        let (source, target) = (rig.area(0, LEN), rig.area(1, LEN));
        let (sent, before) = (source.bytes(), target.bytes());
        // A packet takes 33 ms, and the write would take over two minutes.
        test_link(2, "rate 1");
        let _undo = Undo("heal");
        rig.post(Direction::Write, whole(LEN as u64), &source, &target);
        rig.until(|_| read(target.memory.span().first(4096)) == sent[..4096]);
        rig.quieten(1);
        let landed = target.bytes();
        assert!(landed[LEN - 4096..] == before[LEN - 4096..]);
        assert!(matches!(rig.fault(0), Fault::Verbs { .. }));
        assert!(target.bytes() == landed);
    }
}

mod in_guest {
    use super::*;

    /// Root may lock any amount, so the test runs itself again without that right.
    #[test]
    #[ignore = "needs an RDMA device"]
    fn eight_links_fit_in_8_mib_of_locked_memory() {
        let devices = second_rail();
        let nic = devices.nic(0);
        if nic.device.locked_limit_bytes() != Some(8 << 20) {
            let output = Command::new("prlimit")
                .args(["--memlock=8388608", "setpriv", "--bounding-set=-ipc_lock"])
                .arg(std::env::current_exe().unwrap())
                .args(["--ignored", "--exact", std::thread::current().name().unwrap()])
                .output()
                .unwrap();
            let has_passed = String::from_utf8_lossy(&output.stdout).contains(" 1 passed");
            return assert!(has_passed, "{output:?}");
        }
        let _links: Vec<_> = (0..8).map(|_| Endpoint::new(nic).unwrap()).collect();
        let memory = Mapping::anonymous(64 << 20).unwrap();
        // SAFETY: The memory outlives any registration.
        let error = unsafe { nic.register(host(memory.span()), true, true) }.err().unwrap();
        assert_eq!(error.kind(), ErrorKind::LockedMemory);
        assert_eq!(
            error.to_string(),
            "cannot register 64 MiB on rxe2: the locked-memory limit is 8 MiB; \
             raise it with ulimit -l, or --ulimit memlock=-1 in Docker"
        );
    }
}

fn open(name: &str, port: u8, settings: &VerbsSettings) -> crate::Result<Arc<VerbsNic>> {
    let direct = std::env::var_os("SPINLANE_TEST_DIRECT").is_some_and(|value| value == "1");
    let settings = VerbsSettings { direct: direct || settings.direct, ..settings.clone() };
    let nic = VerbsNic::on(crate::sys::verbs::open(name)?, port, &settings)?;
    self_test(&nic).map(|()| nic)
}
