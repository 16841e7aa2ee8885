//! Bytes that a NIC places late, or hands over inside a completion.

mod on_verbs {
    mod emulated_on_mlx5 {
        use spinlane::{Drive, Message, Receive, Rights, Transport, Write};

        use crate::harm::{Harm, counted};
        use crate::revocation::{Abort, abort_writes};
        use crate::support::{Setup, assert_same, both, contents, pair, pattern};

        /// The target looks as soon as it is told, through a pipe, so nothing on the NIC helps.
        #[test]
        #[ignore = "needs an RDMA device"]
        fn a_write_on_rc_has_landed_when_it_succeeds_though_the_nic_places_it_late() {
            const BYTES: usize = 100_000;
            let _lag = Harm::links(&[0, 1], "lag 5000");
            for setup in Setup::on_verbs() {
                both(&setup, |side| {
                    let (late, into) = (counted(0, "late"), side.region(BYTES));
                    let _grant = side.lend(&into, Rights::WRITE);
                    let remote = side.borrow();
                    for round in 0..10 {
                        if side.is_first() == (round % 2 == 0) {
                            let from = side.filled(BYTES, round);
                            side.port.run(Write::new(&from, &remote));
                            side.barrier();
                        } else {
                            side.barrier();
                            assert_same(&contents(&into), &pattern(round, BYTES));
                        }
                    }
                    assert!(counted(0, "late") > late);
                });
            }
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn canaries_on_rc_stay_whole_though_the_nic_places_writes_late() {
            let _lag = Harm::links(&[0, 1], "lag 20");
            let setup = Setup::new(Transport::Verbs, Drive::Thread);
            abort_writes(setup.clone(), Abort::Revoke, 3);
            abort_writes(setup, Abort::RevokeWhileStopped, 2);
        }

        /// `.ci/test-verbs` runs it with CQEs of 128 bytes too.
        #[test]
        #[ignore = "needs an RDMA device"]
        fn short_messages_on_mlx5_arrive_inside_cqes() {
            for setup in Setup::on_verbs() {
                pair(
                    &setup,
                    |side| {
                        let before = counted(1, "in-cqe");
                        for len in 0..100 {
                            side.port.run(Message::bytes(&side.peer, &pattern(len as u64, len)));
                            side.barrier();
                        }
                        assert!(counted(1, "in-cqe") >= before + 8);
                    },
                    |side| {
                        let pool = side.pool(1, 100);
                        for len in 0..100 {
                            let receive = Receive::new(pool.take().unwrap()).from(&side.peer);
                            let found = side.port.run(receive).buf.unwrap().to_vec().unwrap();
                            assert_same(&found, &pattern(len as u64, len));
                            side.barrier();
                        }
                    },
                );
            }
        }
    }
}
