//! Bounces a message between two engines, each driven by the thread that uses it.

use std::time::{Duration, Instant};

use spinlane::{Completion, Drive, Engine, Message, Operation, Place, Port, Receive};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const ROUNDS: u32 = 500;
const TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> Result {
    // With the inline drive there is no poller, and so no hop between cores.
    let server = Engine::builder().drive(Drive::Inline).listen("127.0.0.1:0").start()?;
    let client = Engine::builder().drive(Drive::Inline).start()?;
    let address = server.local_address().ok_or("the server does not listen")?;
    let echoing = std::thread::spawn(move || echo(&server));

    let peer = client.connect(address, TIMEOUT)?;
    let pool = client.pool(1, 8, Place::Host)?;
    let mut port = client.port(4)?;
    let start = Instant::now();
    for round in 0..ROUNDS {
        let ping = u64::from(round).to_le_bytes();
        run(&mut port, Message::bytes(&peer, &ping))?;
        let pong = run(&mut port, Receive::new(pool.take()?).from(&peer))?.buf;
        assert_eq!(pong.as_ref().and_then(|buf| buf.as_slice()), Some(&ping[..]));
    }
    let each = start.elapsed() / ROUNDS;
    println!("verified {ROUNDS} round trips over {}, of {each:?} each", peer.transport());
    echoing.join().expect("the server panicked")
}

fn echo(engine: &Engine) -> Result {
    let peer = engine.accept(TIMEOUT)?;
    let pool = engine.pool(1, 8, Place::Host)?;
    let mut port = engine.port(4)?;
    for _ in 0..ROUNDS {
        // The buffer moves into each operation, and comes back in its completion.
        let ping = run(&mut port, Receive::new(pool.take()?).from(&peer))?.buf;
        run(&mut port, Message::new(&peer, ping.ok_or("no buffer came back")?))?;
    }
    Ok(())
}

fn run(port: &mut Port, operation: impl Operation) -> Result<Completion> {
    let token = port.submit(operation)?;
    Ok(port.finish(token)?)
}
