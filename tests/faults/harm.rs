//! Harming the links of the Soft-RoCE guest or of the emulated NIC, and of no real machine.

use std::path::Path;
use std::process::Command;

use spinlane::{Drive, Transport};

use crate::support::{Setup, is_child};

/// Rail A joins the devices 0 and 1, and rail B joins 2 and 3.
pub fn two_rails(drive: Drive) -> Setup {
    let [a0, a1, b0, b1] = [0, 1, 2, 3].map(|device| run(&format!("test-link {device} name")));
    Setup::new(Transport::Verbs, drive).nics(&format!("{a0},{b0}"), &format!("{a1},{b1}"))
}

/// Damage that is undone when this is dropped. A child leaves the links to its parent.
#[must_use]
#[derive(Default)]
pub struct Harm {
    repairs: Vec<String>,
}

impl Harm {
    /// Harms what leaves these devices, by an order of `test-link` such as `loss 2`.
    pub fn links(devices: &[usize], order: &str) -> Self {
        devices.iter().fold(Self::default(), |harm, device| {
            harm.with(&format!("test-link {device} {order}"), &format!("test-link {device} heal"))
        })
    }

    pub fn port_down(device: usize) -> Self {
        Self::default().with(&format!("test-link {device} down"), &format!("test-link {device} up"))
    }

    /// Applies netem to the guest's loopback, which carries TCP and every control socket.
    pub fn loopback(settings: &str) -> Self {
        assert!(Path::new("/run/job/test-link").exists(), "run this test under tests/rxe-vm");
        let damage = format!("tc qdisc add dev lo root netem {settings}");
        Self::default().with(&damage, "tc qdisc del dev lo root")
    }

    fn with(mut self, damage: &str, repair: &str) -> Self {
        if !is_child() {
            run(damage);
            self.repairs.push(repair.to_owned());
        }
        self
    }
}

impl Drop for Harm {
    fn drop(&mut self) {
        self.repairs.iter().for_each(|repair| _ = run(repair));
    }
}

/// One of the counts that `test-link` prints of a device.
pub fn counted(device: usize, what: &str) -> u64 {
    run(&format!("test-link {device} {what}")).parse().unwrap()
}

/// Runs a command line, which must succeed, and returns its output.
pub fn run(line: &str) -> String {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output();
    let output = output.unwrap_or_else(|cause| panic!("{line}: {cause}"));
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}
