//! What this crate's own tests, benches and fuzz targets share. It is no part of the API.

#![allow(unsafe_code)]

mod arena;
pub mod fuzz;
pub mod sim;
mod stand;
#[cfg(all(test, not(spinlane_loom)))]
mod timed;

pub use crate::engine::fake::start_on_instant_nics;
pub use crate::gpu::testkit::*;

/// As [`GpuPlan::build_on`](crate::GpuPlan::build_on), with the same kernel on the CPU, and at once.
pub fn build_on_cpu(plan: &crate::GpuPlan, lists: [&[u32]; 2], count: u32) {
    run_build_on_cpu(&plan.builds, lists, count);
}

/// Gives an order to a test link of the guest or the emulated NIC, and returns the answer.
#[cfg(test)]
pub(crate) fn test_link(device: usize, order: &str) -> String {
    let mut command = std::process::Command::new("test-link");
    let output = command.arg(device.to_string()).args(order.split(' ')).output();
    let output = output.expect("run this test under tests/rxe-vm or tests/emulated-nic/run");
    assert!(output.status.success(), "test-link {device} {order}: {output:?}");
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// Every run of a property test tries the same cases, so a failure needs no file to come back.
#[cfg(test)]
pub(crate) fn properties() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
