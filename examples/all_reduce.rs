//! Sums a vector over a ring of processes. Each receive adds to the vector as its bytes arrive.
//!
//! Its one argument is the number of processes, which is 4 if left out.

use std::io::{BufRead, BufReader, Write as _};
use std::process::{Command, Stdio};
use std::time::Duration;

use spinlane::{Element, Engine, Message, Peer, Port, Receive, Reduce, Region};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const ELEMENTS: u64 = 100_003;
const TIMEOUT: Duration = Duration::from_secs(60);

/// One process's place in the ring.
struct Ring {
    rank: u64,
    ranks: u64,
    previous: Peer,
    next: Peer,
    port: Port,
}

impl Ring {
    /// Each chunk goes round once to be summed, and once more to be copied to all.
    fn all_reduce(&mut self, vector: &Region) -> Result {
        let Self { rank, ranks, .. } = *self;
        let offset = |chunk: u64| vector.len() / 4 * chunk / ranks * 4;
        let chunk = |behind: u64| {
            let chunk = (rank + 2 * ranks - behind) % ranks;
            vector.slice(offset(chunk)..offset(chunk + 1))
        };
        for step in 0..2 * (ranks - 1) {
            let mut receive = Receive::new(chunk(step + 1)).from(&self.previous).timeout(TIMEOUT);
            if step < ranks - 1 {
                receive = receive.reduce(Reduce::Sum, Element::F32);
            }
            let send = Message::new(&self.next, chunk(step));
            for token in [self.port.submit(receive)?, self.port.submit(send)?] {
                self.port.finish(token)?;
            }
        }
        Ok(())
    }
}

/// Tells the launcher our address, and learns the next rank's.
fn run_rank(rank: u64, ranks: u64) -> Result {
    let engine = Engine::builder().listen("127.0.0.1:0").start()?;
    println!("{}", engine.local_address().ok_or("not listening")?);
    let mut lines = std::io::stdin().lines();
    let next = engine.connect(lines.next().ok_or("the launcher has gone")??, TIMEOUT)?;
    // Two engines have one connection, whichever of them made it.
    let previous = if ranks <= 2 { next.clone() } else { engine.accept(TIMEOUT)? };
    let mut ring = Ring { rank, ranks, previous, next, port: engine.port(2)? };

    // Small whole numbers, whose sum is exact in any order.
    let multiples = |factor: u64| -> Vec<u8> {
        (0..ELEMENTS).flat_map(|at| ((at % 1000 * factor) as f32).to_ne_bytes()).collect()
    };
    let vector = engine.adopt(multiples(rank + 1))?;
    ring.all_reduce(&vector)?;
    let mut sums = vec![0; vector.len() as usize];
    vector.read(0, &mut sums)?;
    assert!(sums == multiples(ranks * (ranks + 1) / 2), "rank {rank} has a wrong sum");

    // A send's success means only that its source is free, so stay until every rank is done.
    println!("done");
    lines.for_each(drop);
    Ok(())
}

fn launch(ranks: u64) -> Result {
    if !(1..=64).contains(&ranks) {
        return Err("the number of processes must be from 1 to 64".into());
    }
    let (mut children, mut reports) = (Vec::new(), Vec::new());
    for rank in 0..ranks {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([ranks, rank].map(|number| number.to_string()));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        reports.push(BufReader::new(child.stdout.take().ok_or("no pipe")?).lines());
        children.push(child);
    }
    let mut hear_from_all = || -> Result<Vec<String>> {
        reports.iter_mut().map(|lines| Ok(lines.next().ok_or("a rank failed")??)).collect()
    };
    let mut addresses = hear_from_all()?;
    addresses.rotate_left(1);
    for (child, next) in children.iter_mut().zip(addresses) {
        writeln!(child.stdin.as_mut().ok_or("no pipe")?, "{next}")?;
    }
    hear_from_all()?;
    for child in &mut children {
        // Waiting closes its input, which lets it go.
        assert!(child.wait()?.success(), "a rank failed");
    }
    println!("verified the sum of {ELEMENTS} floats in each of {ranks} processes");
    Ok(())
}

fn main() -> Result {
    let mut numbers = std::env::args().skip(1).map(|argument| argument.parse());
    let ranks = numbers.next().unwrap_or(Ok(4))?;
    match numbers.next() {
        Some(rank) => run_rank(rank?, ranks),
        None => launch(ranks),
    }
}
