//! `doctor` between two hosts, for which two processes stand in.

use super::*;

/// Returns how the connecting side ended, and the report that it wrote.
fn between_hosts(ours: &str, theirs: &str) -> (Ended, Value) {
    let folder = tempfile::tempdir().unwrap();
    let doctor = |words: &str| {
        let mut command = spinlane(&format!("doctor --total-mib 0.125 {words}"));
        command.env("SPINLANE_SECRET", "hunter2").current_dir(&folder);
        command
    };
    let (listener, address) = Running::listen(&mut doctor(theirs));
    let ended = run(doctor(ours).args(["--connect", &address]).env("NCCL_IB_SL", "3"));
    assert_eq!(listener.end().status, ended.status, "{ended:#?}");
    assert_eq!(names(folder.path()), ["spinlane-doctor.json"]);
    let text = fs::read_to_string(folder.path().join("spinlane-doctor.json")).unwrap();
    assert!(!text.contains("hunter2"));
    (ended, serde_json::from_str(&text).unwrap())
}

#[test]
fn the_report_has_both_hosts_even_if_they_have_no_nic() {
    let _turn = turn();
    let (ended, report) = between_hosts("--transport tcp --json", "--transport tcp");
    assert_eq!(ended.verified(), report);
    assert_eq!(statuses(&report, "verbs"), ["missing"]);
    for (host, origin) in [(0, "environment"), (1, "default")] {
        let host = &report["hosts"][host];
        assert_eq!(statuses(host, "tcp, host"), ["ok"]);
        let mut settings = host["info"]["configuration"].as_array().unwrap().iter();
        let level = settings.find(|one| one["key"] == "verbs.service_level").unwrap();
        assert_eq!(level["origin"]["source"], origin);
    }
}

#[test]
fn a_doctor_and_a_benchmark_tell_each_other_apart() {
    let _turn = turn();
    for (listening, connecting) in [("doctor", "demo"), ("demo", "doctor --output /dev/null")] {
        let (listener, address) = Running::listen(&mut spinlane(listening));
        run(spinlane(connecting).args(["--connect", &address])).fails(1, "doctor");
        listener.end().fails(1, "doctor");
    }
}

mod on_verbs {
    use super::*;

    /// Keeps the local checks to verbs, and makes a silent pair fail soon.
    const QUICK: &str = "--transport verbs --set verbs.ack_timeout=12";

    fn test_link(words: &str) -> String {
        let output = Command::new("test-link").args(words.split(' ')).output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    fn on(devices: &[u8]) -> String {
        let names = Vec::from_iter(devices.iter().map(|it| test_link(&format!("{it} name"))));
        format!("{QUICK} --nic {}", names.join(","))
    }

    #[test]
    #[ignore = "needs the emulated NIC"]
    fn every_emulated_pair_is_tried_by_both_ways_of_posting_on_mlx5() {
        let _turn = turn();
        let (ended, report) = between_hosts(&on(&[0]), &on(&[1, 3]));
        assert_eq!((ended.status, &report["verified"]), (Some(0), &json!(true)), "{ended:#?}");
        let findings = report["findings"].as_array().unwrap();
        let find =
            |check: String| findings.iter().find(|one| one["check"] == check).expect(&ended.out);
        for posting in ["verbs", "direct"] {
            let pair = find(format!("rdma, mlx5_0:1 to mlx5_1:1, {posting}"));
            assert_eq!([&pair["posting"], &pair["line_gb_per_s"]], [&json!(posting), &json!(50.0)]);
            assert!(
                ["write_gb_per_s", "read_gb_per_s"]
                    .iter()
                    .all(|key| pair[key].as_f64() > Some(0.0))
            );
            assert_eq!(find(format!("abort, mlx5_0:1 to mlx5_1:1, {posting}"))["late_bytes"], 0);
        }
        assert_eq!(statuses(&report, "rdma, mlx5_0:1 to mlx5_3:1"), ["missing"]);
        assert_eq!(statuses(&report, "mlx5_3:1 of the other host"), ["warning"]);
        assert!(ended.out.contains("% of 400 Gb/s") && ended.out.contains("spinlane-doctor.json"));
    }

    #[test]
    #[ignore = "needs the emulated NIC"]
    fn an_emulated_path_that_drops_full_packets_is_broken_on_mlx5() {
        let _turn = turn();
        let (ours, theirs) = (on(&[0]), on(&[1]));
        test_link("1 mtu 1024");
        let (ended, report) = between_hosts(&ours, &theirs);
        test_link("1 heal");
        ended.fails(1, "broken checks");
        assert_eq!(statuses(&report, "rdma, mlx5_0:1 to mlx5_1:1"), ["broken"]);
        assert!(report["findings"][0]["remedy"].as_str().unwrap().contains("MTU"), "{report}");
    }

    #[test]
    #[ignore = "needs the emulated EFA"]
    fn emulated_devices_that_do_not_meet_point_to_the_security_group_on_efa() {
        let _turn = turn();
        assert!(run(&mut spinlane("info")).out.contains("security group"));
        let (ended, report) = between_hosts(&on(&[0]), &on(&[1, 3]));
        ended.fails(1, "broken checks: 1");
        let findings = report["findings"].as_array().unwrap();
        assert!(findings[0]["read_gb_per_s"].as_f64() > Some(0.0), "{report}");
        assert_eq!(statuses(&report, "rdma, efa_0:1 to efa_3:1"), ["broken"]);
        assert!(findings[1]["remedy"].as_str().unwrap().contains("security group"));
    }
}
