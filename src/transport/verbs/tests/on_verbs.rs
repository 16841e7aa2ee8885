//! The cases on real devices: `SPINLANE_TEST_NICS`, or rxe0 and rxe1.

use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::*;
use crate::error::ErrorKind;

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

/// Runs a command line, which must succeed, and returns its output.
fn run(line: &str) -> String {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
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

/// These tests harm the network, so they run only in tests/rxe-vm, on its second rail.
mod in_guest {
    use super::*;

    const RETRIES_EXCEEDED: u32 = 12;

    fn second_rail() -> Devices {
        // The script exists only in the guest.
        run("which rxe-link");
        Devices::named(["rxe2", "rxe3"], &VerbsSettings::default())
    }

    fn counter(nic: &str, name: &str) -> String {
        run(&format!("cat /sys/class/infiniband/{nic}/ports/1/hw_counters/{name}"))
    }

    /// Runs a command line when it is dropped.
    struct Undo(&'static str);

    impl Drop for Undo {
        fn drop(&mut self) {
            run(self.0);
        }
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn no_send_ever_finds_no_receive() {
        let devices = second_rail();
        let counts = || ["rxe2", "rxe3"].map(|nic| counter(nic, "send_rnr_err"));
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
        run("tc qdisc add dev v2 root netem loss 100%");
        let _undo = Undo("tc qdisc del dev v2 root");
        rig.links[0].probe();
        assert!(matches!(rig.fault(0), Fault::Verbs { status: RETRIES_EXCEEDED, .. }));
        rig.quieten(0);
        run("tc qdisc change dev v2 root netem loss 2%");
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
        let mut rig = Rig::new(&devices, 4);
        run("rxe-link 2 down");
        let undo = Undo("rxe-link 2 up");
        wait_for(NicEvent::PortDown);
        assert!(!nic.is_active());
        assert_eq!(nic.endpoint().err().unwrap().kind(), ErrorKind::Connect);
        rig.links[0].probe();
        // With no route, Soft-RoCE may flush the pair and name no cause.
        let fault = rig.fault(0);
        assert!(matches!(fault, Fault::Verbs { .. } | Fault::LinkDown), "{fault}");
        rig.quieten(0);
        drop(undo);
        wait_for(NicEvent::PortUp);
        // The addresses come back a moment after the port.
        let is_routable = |end: Endpoint| end.card().gid.to_ipv4_mapped().is_some();
        while !devices.nics.iter().all(|nic| nic.endpoint().is_ok_and(is_routable)) {
            devices.tick();
        }
        cases::pages_land_before_the_slot_behind_them(Rig::new(&devices, 4));
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn dropping_busy_links_leaks_nothing() {
        let devices = second_rail();
        let resources = || ["rxe2", "rxe3"].map(|nic| run(&format!("rdma res show {nic}")));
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

    /// Root may lock any amount, so the test runs itself again without that right.
    #[test]
    #[ignore = "needs an RDMA device"]
    fn eight_links_fit_in_8_mib_of_locked_memory() {
        let devices = second_rail();
        let nic = devices.nic(0);
        if nic.device.locked_limit_bytes() != Some(8 << 20) {
            let output = run(&format!(
                "prlimit --memlock=8388608 setpriv --bounding-set=-ipc_lock {} --ignored --exact {}",
                std::env::current_exe().unwrap().display(),
                std::thread::current().name().unwrap(),
            ));
            return assert!(output.contains(" 1 passed"), "{output}");
        }
        let _links: Vec<_> = (0..8).map(|_| nic.endpoint().unwrap()).collect();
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
    VerbsNic::on(crate::sys::verbs::open(name)?, port, settings)
}
