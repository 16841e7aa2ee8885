//! Tests of the GPU layer, and what they share.

mod anywhere;
mod builds;
mod copy_on_gpu;
mod memory_on_gpu;
mod order_on_gpu;
mod speed;

use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::Device;
use super::copier::{Copier, Ticket};
use crate::error::Fault;
use crate::sync::lock;

const CHILD: &str = "SPINLANE_TEST_CHILD";

/// GPU 0, for one test at a time: a test that frees memory would wait for another's held stream.
pub(crate) fn gpu() -> (Arc<Device>, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = lock(&TURN);
    (Device::open(0).unwrap(), turn)
}

pub(crate) fn random_bytes(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Spins until `is_done`. The limit only turns a hang into a failure.
#[track_caller]
pub(crate) fn eventually(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(10), "it never happened");
    }
}

#[track_caller]
fn finish(copier: &mut dyn Copier, ticket: Ticket) -> Result<(), Fault> {
    let mut finished = Ok(0);
    eventually(|| {
        finished = copier.finished();
        !finished.is_ok_and(|finished| finished < ticket)
    });
    finished.map(drop)
}

fn is_child() -> bool {
    std::env::var_os(CHILD).is_some()
}

/// Runs the current test again, in a process where [`is_child`] holds.
fn child() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let test = std::thread::current().name().unwrap().to_owned();
    command.args([&test, "--exact", "--include-ignored", "--nocapture"]).env(CHILD, "1");
    command
}

/// Runs `body` in a new process with these variables set.
fn in_own_process(variables: &[(&str, &str)], body: impl FnOnce()) {
    if is_child() {
        return body();
    }
    let output = child().envs(variables.iter().copied()).output().unwrap();
    let [said, complained] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(
        output.status.success() && said.contains("1 passed"),
        "{variables:?}: {said}{complained}"
    );
}
