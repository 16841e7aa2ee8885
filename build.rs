//! Builds the C++ half of the NIXL back end, which pyproject.toml puts into the wheel. It is a
//! library of its own, so that the Python package needs neither libstdc++ nor a C++ compiler.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const SOURCE: &str = "src/nixl/plugin.cpp";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    if env::var_os("CARGO_FEATURE_PYTHON").is_none() {
        return;
    }
    println!("cargo::rerun-if-env-changed=CXX");
    let compiler = env::var("CXX").ok().filter(|command| !command.trim().is_empty());
    let compiler = compiler.as_deref().unwrap_or("c++");
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let library = folder.join("libplugin_SPINLANE.so");
    std::fs::remove_file(&library).ok();
    let mut words = compiler.split_whitespace();
    let outcome = Command::new(words.next().unwrap_or_default())
        .args(words)
        .args(["-std=c++17", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden", "-fPIC"])
        .args(["-shared", "-s", SOURCE, "-o"])
        .arg(&library)
        .output();
    let cause = match outcome {
        Ok(output) if output.status.success() => return,
        Ok(output) => String::from_utf8_lossy(&output.stderr).into_owned(),
        Err(error) => error.to_string(),
    };
    println!("cargo::warning=the package will lack the NIXL back end, since `{compiler}` failed:");
    cause.lines().for_each(|line| println!("cargo::warning={line}"));
    // A file that is missing has the next build try again.
    println!("cargo::rerun-if-changed={}", library.display());
}
