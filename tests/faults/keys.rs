//! Indirect keys through libmlx5, and NICs on which they cannot be had.

mod on_verbs {
    mod emulated_on_mlx5 {
        use spinlane::{Drive, Path, Read, Region, Remote, Rights, Transport, Write};

        use crate::harm::{Harm, counted, run};
        use crate::support::{Setup, Side, assert_same, contents, eventually, fill, pair, pattern};

        const BYTES: usize = 300_000;

        fn setup() -> Setup {
            Setup::new(Transport::Verbs, Drive::Thread).patient()
        }

        /// Segments of this length, which divides [`BYTES`], last to first and a byte apart.
        fn in_segments(side: &Side, len: usize) -> Region {
            let mut bytes = vec![0u8; BYTES / len * (len + 1)];
            let segments = bytes.chunks_mut(len + 1).rev().map(|it| (it.as_mut_ptr(), len as u64));
            let segments: Vec<_> = segments.collect();
            // SAFETY: The vector is its own owner.
            unsafe { side.engine.register_segments(&segments, bytes) }.unwrap()
        }

        /// Writes under a grant of all but the first byte, and reads back. Short ones would be
        /// inline, and inside a CQE. Returns whether each NIC has used an indirect key.
        fn round_trip(side: &mut Side, ours: &Region, remote: &Remote, seed: u64) -> [bool; 2] {
            let before = [0, 1].map(|device| counted(device, "indirect"));
            let parts = [1..9, 9..BYTES as u64];
            fill(ours, seed);
            for part in parts.clone() {
                let write = Write::new(ours.slice(part.clone()), remote).at(part.start - 1);
                assert_eq!(side.port.run(write).path, Some(Path::Rdma));
            }
            side.tell(&Some(seed));
            side.barrier();
            ours.write(1, &vec![0; BYTES - 1]).unwrap();
            for part in parts {
                let read = Read::new(remote, ours.slice(part.clone())).at(part.start - 1);
                assert_eq!(side.port.run(read).path, Some(Path::Rdma));
            }
            assert_same(&contents(ours), &pattern(seed, BYTES));
            [0, 1].map(|device| counted(device, "indirect") > before[device])
        }

        /// `rounds` gets a function that makes a round trip.
        fn with_regions(
            setup: &Setup,
            make: impl Fn(&Side) -> Region,
            rounds: impl FnOnce(&mut Side, &mut dyn FnMut(&mut Side) -> [bool; 2]),
        ) {
            let first = |side: &mut Side| {
                let (ours, remote, mut seed) = (make(side), side.borrow(), 0);
                assert_eq!(ours.nic_refusal(), None);
                rounds(side, &mut |side| {
                    seed += 1;
                    round_trip(side, &ours, &remote, seed)
                });
                side.tell(&None::<u64>);
            };
            pair(setup, first, |side| {
                let theirs = make(side);
                let _grant = side.lend(theirs.slice(1..), Rights::READ | Rights::WRITE);
                while let Some(seed) = side.hear::<Option<u64>>() {
                    assert_same(&contents(&theirs)[1..], &pattern(seed, BYTES)[1..]);
                    side.barrier();
                }
            });
        }

        fn uses_indirect_keys(setup: &Setup, make: impl Fn(&Side) -> Region, expected: [bool; 2]) {
            with_regions(setup, make, |side, round| assert_eq!(round(side), expected));
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn a_region_of_many_segments_has_one_key() {
            // The second is a key of keys.
            for len in [7500, 200] {
                uses_indirect_keys(&setup(), |side| in_segments(side, len), [true; 2]);
            }
            let first = |side: &mut Side| {
                let before = counted(0, "mr");
                let regions = [side.region(BYTES), in_segments(side, 200)];
                let [whole, scattered] = regions.each_ref().map(|region| {
                    side.peer.grant(region, Rights::READ).unwrap().descriptor().to_string().len()
                });
                assert_eq!(whole, scattered, "both descriptors hold their key");
                drop(regions);
                eventually("every key is destroyed", || counted(0, "mr") <= before);
            };
            pair(&setup(), first, |_| {});
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn a_nic_that_refuses_them_or_gets_them_wrong_keeps_a_key_for_each_segment() {
            let make = |side: &Side| in_segments(side, 7500);
            for (device, order) in [(0, "no-devx"), (1, "no-devx"), (0, "skew 1"), (1, "skew 1")] {
                let _harm = Harm::links(&[device], order);
                uses_indirect_keys(&setup(), make, [device != 0, device != 1]);
            }
            uses_indirect_keys(&setup().set("verbs.indirect_keys", "false"), make, [false; 2]);
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn a_region_beyond_the_largest_registration_has_one_key_or_several() {
            let setup =
                setup().set("verbs.bulk_slot_bytes", "8 KiB").set("verbs.receive_depth", "8");
            let _limit = Harm::links(&[0, 1], "max-mr 256");
            uses_indirect_keys(&setup, |side| side.region(BYTES), [true; 2]);
            let _refusal = Harm::links(&[0, 1], "no-devx");
            uses_indirect_keys(&setup, |side| side.region(BYTES), [false; 2]);
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn a_region_that_has_grown_has_one_key() {
            let make = |side: &Side| {
                (1..3).fold(side.region(BYTES / 3), |region, _| {
                    let mut more = vec![0u8; BYTES / 3];
                    let segment = (more.as_mut_ptr(), more.len() as u64);
                    // SAFETY: The vector is its own owner.
                    unsafe { side.engine.grow(&region, &[segment], more) }.unwrap()
                })
            };
            uses_indirect_keys(&setup(), make, [true; 2]);
        }

        #[test]
        #[ignore = "needs an RDMA device"]
        fn a_descriptor_outlives_resets_after_which_indirect_keys_go_and_come() {
            // The round after it waits for the NIC, whose own check uses indirect keys.
            let reset = |side: &mut Side, device: usize| {
                let failures = |side: &Side| side.engine.metrics().nics[0].link_failures;
                let before = failures(side);
                run(&format!("test-link {device} fatal"));
                side.until("the link is back", |side| {
                    failures(side) > before && side.engine.metrics().peers[0].links == 1
                });
            };
            with_regions(
                &setup(),
                |side| in_segments(side, 7500),
                |side, round| {
                    for device in [0, 1] {
                        let harm = Harm::links(&[device], "skew 1");
                        reset(side, device);
                        round(side);
                        assert_eq!(round(side), [device != 0, device != 1]);
                        drop(harm);
                        reset(side, device);
                        round(side);
                        assert_eq!(round(side), [true; 2]);
                    }
                },
            );
        }
    }
}
