//! Direct posting has its barriers where libmlx5 has them, in optimised machine code. No emulation
//! shows that one is missing. src/sys/verbs/mlx5/barrier.rs gives the source of each.

use std::process::Command;

/// What a CPU's barriers are written as. One that only binds the compiler is its comment.
struct Cpu {
    target: &'static str,
    before_record: &'static str,
    around_register: &'static str,
    after_owner_bit: &'static str,
    before_hand_back: &'static str,
    /// How many stores copy a block to a register.
    block_stores: usize,
}

const X86_64: Cpu = Cpu {
    target: "x86_64-unknown-linux-gnu",
    before_record: "# compiler only",
    around_register: "sfence",
    after_owner_bit: "lfence",
    before_hand_back: "# compiler only",
    block_stores: 8,
};

const AARCH64: Cpu = Cpu {
    target: "aarch64-unknown-linux-gnu",
    before_record: "dmb oshst",
    around_register: "dsb st",
    after_owner_bit: "dmb oshld",
    before_hand_back: "dmb oshld",
    block_stores: 1,
};

fn assembly(cpu: &Cpu) -> String {
    let output = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--edition=2024", "--crate-type=lib", "-Copt-level=3", "-Ccodegen-units=1"])
        .args(["--emit=asm=-", "--target", cpu.target])
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/barriers/probe.rs"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A function's barriers from the first on, and "store" for each store among them but to the stack.
fn steps(assembly: &str, cpu: &Cpu, name: &str) -> Vec<&'static str> {
    let is_label =
        |line: &&str| line.ends_with(':') && line.contains(name) && !line.starts_with('.');
    let body = assembly.lines().skip_while(|line| !is_label(line));
    let body = body.take_while(|line| !line.starts_with(".Lfunc_end"));
    let barriers = [cpu.before_record, cpu.around_register, cpu.after_owner_bit];
    let step = |line: &str| {
        let line = line.trim().replace('\t', " ");
        let is_store = (line.starts_with("mov") && line.ends_with(')') && !line.contains("(%rsp)"))
            || (line.starts_with("st") && !line.contains("[sp"));
        barriers.into_iter().find(|&barrier| barrier == line).or(is_store.then_some("store"))
    };
    body.filter_map(step).collect()
}

fn check(cpu: &Cpu) {
    let (assembly, register) = (assembly(cpu), cpu.around_register);
    let steps = |name| steps(&assembly, cpu, name);
    // The first store is of the register's turn.
    let ring = |stores| {
        let record = ["store", cpu.before_record, "store", register];
        [&record[..], &vec!["store"; stores], &[register]].concat()
    };
    assert_eq!(steps("plain_doorbell"), ring(1));
    assert_eq!(steps("blueflame"), ring(cpu.block_stores));
    assert_eq!(steps("CompletionRing3arm"), ["store", register, "store", register]);

    // These have loops, whose parts may lie in any order.
    let has = |name, part: &[&str]| steps(name).windows(part.len()).any(|found| found == part);
    assert!(has("ReceiveRing4post", &[cpu.before_record, "store"]));
    assert!(has("CompletionRing4poll", &[cpu.after_owner_bit]));
    assert!(has("CompletionRing4poll", &[cpu.before_hand_back, "store"]));
}

#[test]
fn the_barriers_of_this_cpu_are_in_place() {
    check(if cfg!(target_arch = "aarch64") { &AARCH64 } else { &X86_64 });
}

#[test]
#[ignore = "needs `rustup target add aarch64-unknown-linux-gnu`"]
fn the_barriers_of_aarch64_are_in_place() {
    check(&AARCH64);
}
