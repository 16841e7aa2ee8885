//! What this machine does with no engine in the way. Each figure is a median, in seconds, of runs
//! that follow one to warm up.

#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use spinlane::{LocalCopy, Place, Region};

use crate::cache::{Deal, heap};
use crate::failure::{Outcome, cannot};
use crate::report::median;
use crate::side::Side;

const SOCKET_PATIENCE: Duration = Duration::from_secs(60);
const SOCKET_ACTION: &str = "measure a raw socket";

fn median_seconds(runs: u64, mut work: impl FnMut(u64) -> Outcome<()>) -> Outcome<f64> {
    let time = |run| {
        let start = Instant::now();
        work(run).map(|()| start.elapsed().as_secs_f64())
    };
    Ok(median((0..=runs).map(time).collect::<Outcome<Vec<_>>>()?.split_off(1)))
}

/// One `memcpy` a page, between two host regions whose engine has shut down.
pub fn memcpy_pages(
    [source, destination]: &[Region; 2],
    page_bytes: u64,
    deals: impl Iterator<Item = Deal>,
) -> f64 {
    let time = |deal: Deal| {
        for (region, pages) in [(source, &deal.source), (destination, &deal.destination)] {
            let fits = |&page: &u32| (u64::from(page) + 1) * page_bytes <= region.len();
            assert!(region.place() == Place::Host && pages.iter().all(fits));
        }
        let (from, to, len) = (source.as_ptr(), destination.as_ptr(), page_bytes as usize);
        let start = Instant::now();
        for (&page, &place) in deal.source.iter().zip(&deal.destination) {
            // SAFETY: Both pages were just found inside host regions, which no engine uses now.
            unsafe { to.add(place as usize * len).copy_from(from.add(page as usize * len), len) };
        }
        start.elapsed().as_secs_f64()
    };
    median(deals.map(time).skip(1).collect())
}

/// One `memcpy` of this many bytes that no cache holds.
pub fn memcpy_cold(bytes: usize) -> Outcome<f64> {
    const RUNS: usize = 64;
    /// The parts that are copied were written first, and all that follows pushes them out.
    const BEHIND_BYTES: usize = 256 << 20;
    let mut memory = heap((2 * (RUNS + 1) * bytes + BEHIND_BYTES) as u64)?;
    median_seconds(RUNS as u64, |run| {
        let (from, rest) = memory[2 * run as usize * bytes..].split_at_mut(bytes);
        rest[..bytes].copy_from_slice(from);
        std::hint::black_box(rest);
        Ok(())
    })
}

/// One contiguous copy, from the start of a GPU region to the bytes that follow.
pub fn device_copy(region: &Region, bytes: u64, runs: u64) -> Outcome<f64> {
    let copy = LocalCopy::new(region.slice(..bytes), region.slice(bytes..2 * bytes));
    median_seconds(runs, |_| Ok(copy.run()?))
}

/// The leader's end of a plain loopback socket, if the peer is on this host.
pub fn connect(side: &mut Side) -> Outcome<Option<TcpStream>> {
    side.tell(side.is_near)?;
    if !side.is_near {
        return Ok(None);
    }
    // Through a tunnel, a peer on another host seems to be on loopback too.
    let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, side.hear::<u16>()?)).ok();
    side.tell(())?;
    let is_accepted: bool = side.hear()?;
    socket.filter(|_| is_accepted).map(prepare).transpose().map_err(cannot(SOCKET_ACTION))
}

/// The follower's end of that socket.
pub fn accept(side: &mut Side) -> Outcome<Option<TcpStream>> {
    if !side.hear::<bool>()? {
        return Ok(None);
    }
    let failed = cannot(SOCKET_ACTION);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(&failed)?;
    listener.set_nonblocking(true).map_err(&failed)?;
    side.tell(listener.local_addr().map_err(&failed)?.port())?;
    side.hear::<()>()?;
    let socket = listener.accept().ok();
    side.tell(socket.is_some())?;
    socket.map(|(socket, _)| prepare(socket)).transpose().map_err(failed)
}

fn prepare(socket: TcpStream) -> io::Result<TcpStream> {
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(SOCKET_PATIENCE))?;
    socket.set_write_timeout(Some(SOCKET_PATIENCE))?;
    Ok(socket)
}

/// One contiguous buffer into another of its size, until the receiver has acknowledged it.
pub fn send(mut socket: TcpStream, bytes: u64, runs: u64) -> Outcome<f64> {
    let buffer = heap(bytes)?;
    median_seconds(runs, |_| {
        let sent = socket.write_all(&buffer).and_then(|()| socket.read_exact(&mut [0]));
        sent.map_err(cannot(SOCKET_ACTION))
    })
}

pub fn receive(mut socket: TcpStream, bytes: u64, runs: u64) -> Outcome<()> {
    let mut buffer = heap(bytes)?;
    (0..=runs)
        .try_for_each(|_| socket.read_exact(&mut buffer).and_then(|()| socket.write_all(&[0])))
        .map_err(cannot(SOCKET_ACTION))
}
