//! A peer that had to start on TCP, because its NICs did not reach each other.

mod on_verbs {
    mod emulated {
        use std::cell::Cell;
        use std::time::Instant;

        use spinlane::{Drive, Nic, Transport};

        use crate::harm::{Harm, run};
        use crate::support::{PATIENCE, Setup, Side, pair};
        use crate::traffic::{Sender, receive_traffic};

        #[test]
        #[ignore = "needs an RDMA device"]
        fn a_peer_is_on_tcp_while_long_packets_are_dropped_and_then_moves_to_verbs() {
            let setup =
                Setup::new(Transport::Tcp, Drive::Thread).patient().tweak(|builder, side| {
                    let nic = Nic::select(&run(&format!("test-link {side} name"))).unwrap();
                    builder.set("transport", "verbs,tcp").unwrap().nic(nic)
                });
            let harm = Cell::new(Some(Harm::links(&[0], "mtu 600")));
            let first = |side: &mut Side| {
                let mut sender = Sender::start(side);
                sender.round(side);
                drop(harm.take());
                let start = Instant::now();
                while side.engine.metrics().nics[0].bytes == 0 {
                    assert!(start.elapsed() < PATIENCE, "it stays on TCP");
                    sender.round(side);
                }
                assert_eq!(side.peer.transport(), Transport::Verbs);
                sender.finish(side);
            };
            pair(&setup, first, receive_traffic);
        }
    }
}
