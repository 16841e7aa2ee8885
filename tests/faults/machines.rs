//! The choice of NICs on the emulated NIC's PCI trees, with no setting. Its GPUs cannot be used, so
//! this is about host memory, which lies on NUMA node 0.

mod on_verbs {
    mod emulated_on_mlx5 {
        use std::process::Command;
        use std::time::Instant;

        use spinlane::{Drive, Transport};

        use crate::harm::Harm;
        use crate::support::{PATIENCE, Setup, Side, pair};
        use crate::traffic::{Sender, receive_traffic};

        /// To `test-link`, a machine's NICs come after the four of the rails.
        const FIRST_DEVICE: usize = 4;

        /// Whether this process sees the machine. If not, it has run the test in one that does.
        fn is_on(machine: &str) -> bool {
            const MARK: &str = "SPINLANE_TEST_MACHINE";
            if std::env::var_os(MARK).is_some() {
                return true;
            }
            let test = std::thread::current().name().unwrap().to_owned();
            let mut command = Command::new("test-machine");
            command.arg(machine).arg(std::env::current_exe().unwrap()).env(MARK, machine);
            let output = command.args(["--ignored", "--exact", &test]).output().unwrap();
            let text = String::from_utf8_lossy(&output.stdout);
            assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
            false
        }

        fn number(name: &str) -> usize {
            name.strip_prefix("mlx5_").unwrap().parse().unwrap()
        }

        /// The NICs that move the bytes of one round.
        fn carriers(side: &mut Side, sender: &mut Sender) -> Vec<usize> {
            let before = side.engine.metrics().nics;
            sender.round(side);
            let both = side.engine.metrics().nics.into_iter().zip(before);
            both.filter(|(now, was)| now.bytes > was.bytes).map(|it| number(&it.0.name)).collect()
        }

        fn near_nics_carry_until_they_fail(machine: &str, near: &[usize], far: &[usize]) {
            if !is_on(machine) {
                return;
            }
            // SAFETY: The mask is one word. A container that forbids this hides a page's node too.
            let knows_nodes =
                unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_BIND, &1u64, 64) } == 0;
            let all = [near, far].concat();
            let best = if knows_nodes { near } else { &all };
            let only = |found: Vec<usize>, among: &[usize]| {
                !found.is_empty() && found.iter().all(|nic| among.contains(nic))
            };
            let first = |side: &mut Side| {
                let nics = side.engine.metrics().nics;
                let mut chosen = Vec::from_iter(nics.iter().map(|nic| number(&nic.name)));
                chosen.sort_unstable();
                assert_eq!(chosen, all);
                let mut sender = Sender::start(side);
                for _ in 0..2 {
                    assert!(only(carriers(side, &mut sender), best));
                }
                let down =
                    Vec::from_iter(near.iter().map(|nic| Harm::port_down(FIRST_DEVICE + nic)));
                sender.round(side);
                assert!(only(carriers(side, &mut sender), far));
                drop(down);
                let start = Instant::now();
                while !only(carriers(side, &mut sender), best) {
                    assert!(start.elapsed() < PATIENCE, "it stays on the far NICs");
                }
                sender.finish(side);
            };
            let setup = Setup::new(Transport::Verbs, Drive::Inline).nics("auto", "auto");
            pair(&setup.patient(), first, receive_traffic);
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn two_sockets_use_the_nic_of_the_memory_until_it_fails() {
            near_nics_carry_until_they_fail("two-socket", &[0], &[1]);
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn a_dgx_uses_the_compute_nics_of_the_memory_until_they_fail() {
            near_nics_carry_until_they_fail("dgx-h100", &[0, 3, 4, 5], &[6, 9, 10, 11]);
        }
    }
}
